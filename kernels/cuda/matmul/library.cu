/* cuBLASLt is column-major, so it computes the transposed result: its A is our b, and its B is our a.
 *
 * A shape starts with the algorithm that the library's heuristics rank first. Once a large shape has proved
 * common, its next calls take turns among the first few, between events that are read whenever they have
 * passed. So choosing adds no work and no wait, and it times real operands at the clocks of real training.
 *
 * The library deals tiles to all multiprocessors in advance, so a few that NCCL holds can double its time.
 * Some of the candidates therefore leave multiprocessors out, and win where collectives run beside them. */
#include "kernels/cuda/matmul/library.cuh"

#include <cublasLt.h>
#include <stdlib.h>

namespace
{

constexpr size_t LIBRARY_BYTES = 32 * VL_MIB, SCALE_SPACING = 256;
static_assert(VL_CUDA_SCRATCH_BYTES + LIBRARY_BYTES + 2 * SCALE_SPACING < VL_CUDA_WORKSPACE_BYTES);

constexpr int SLOTS = 4096, CALLS_BEFORE_CONTEST = 32, LEAST_CONTEST_SIDE = 1024;
constexpr int SPARED[] = {16, 24, 32}; /* multiprocessors */
constexpr int BEST_RANKED = 4, CANDIDATES = BEST_RANKED + VL_COUNT(SPARED);
constexpr int ROUNDS = 5; /* the first loads the kernels, and does not count */
constexpr double LEAST_CONTEST_FLOPS = 2e10, WINNING_MARGIN = 0.98;

struct shape {
    int64_t rows, columns, depth, traits;
};

struct candidate {
    cublasLtMatmulAlgo_t algorithm;
    int32_t processors; /* 0 means all */
};

struct contest {
    cudaEvent_t starts[ROUNDS * CANDIDATES], ends[ROUNDS * CANDIDATES];
    double flops[ROUNDS * CANDIDATES];
    int runs;
};

struct choice {
    shape key;
    bool used, settled;
    int count, best, calls;
    candidate candidates[CANDIDATES];
    contest *running;
};

} // namespace

struct vl_cuda_matmuls {
    cublasLtHandle_t library;
    char *workspace; /* the library's, then the two scales of an FP8 matmul */
    choice choices[SLOTS];
    int used;
};

namespace
{

/* A matmul in the library's words. */
struct call {
    const vl_kernels *k;
    vl_cuda_matmuls *matmuls;
    const vl_matmul *matmul;
    vl_tensor addend;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, c, d;
};

cudaDataType_t library_dtype(vl_dtype dtype)
{
    return dtype == VL_F32       ? CUDA_R_32F
           : dtype == VL_BF16    ? CUDA_R_16BF
           : dtype == VL_F8_E4M3 ? CUDA_R_8F_E4M3
                                 : CUDA_R_8F_E5M2;
}

int64_t leading(vl_tensor x)
{
    return VL_MAX(x.stride, x.columns);
}

void describe(cublasLtMatrixLayout_t layout, vl_tensor x)
{
    cublasLtMatrixLayoutInit(layout, library_dtype(x.dtype), x.columns, x.rows, leading(x));
}

template <typename T> void set(call &c, cublasLtMatmulDescAttributes_t attribute, T value)
{
    cublasLtMatmulDescSetAttribute(&c.operation, attribute, &value, sizeof value);
}

template <typename T>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute, T value)
{
    cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value);
}

__global__ void scales_kernel(float *of_a, float *of_b, vl_tensor a, vl_tensor b)
{
    *of_a = vl_fp8_scale(a.dtype, *a.largest);
    *of_b = vl_fp8_scale(b.dtype, *b.largest);
}

/* The tensor cores' short FP8 sums are faster, and lose far less than the operands have; but a weight's
 * gradient sums over every token, so it is promoted to float32 as it goes. */
void describe_fp8(call &c)
{
    float *of_a = reinterpret_cast<float *>(c.matmuls->workspace + LIBRARY_BYTES);
    float *of_b = of_a + SCALE_SPACING / sizeof(float);
    scales_kernel<<<1, 1, 0, vl_cuda_stream(c.k)>>>(of_a, of_b, c.matmul->a, c.matmul->b);
    vl_cuda_check(c.k, "matmul", cudaGetLastError());
    set(c, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_b);
    set(c, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_a);
    set(c, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t(c.matmul->out.dtype == VL_BF16 && !c.matmul->over_tokens));
}

void describe(call &c)
{
    const vl_matmul *matmul = c.matmul;
    cublasLtMatmulDescInit(&c.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(c, CUBLASLT_MATMUL_DESC_TRANSA, matmul->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(c, CUBLASLT_MATMUL_DESC_TRANSB, matmul->transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (matmul->bias.data) {
        set(c, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
        set(c, CUBLASLT_MATMUL_DESC_BIAS_POINTER, matmul->bias.data);
    }
    if (vl_is_fp8(matmul->a.dtype))
        describe_fp8(c);
    describe(&c.a, matmul->b);
    describe(&c.b, matmul->a);
    describe(&c.c, c.addend);
    describe(&c.d, matmul->out);
}

/* In bytes, up to 16: of the rows' starts, and with `ends` of their lengths too. */
uint32_t alignment(vl_tensor x, bool ends = false)
{
    uintptr_t elements = uintptr_t(leading(x) | (ends ? x.columns : 0));
    uintptr_t bits = reinterpret_cast<uintptr_t>(x.data) | elements * vl_dtype_size(x.dtype) | 16;
    return uint32_t(bits & -bits);
}

int find_candidates(call &c, candidate *candidates, int wanted, int32_t processors = 0)
{
    set(c, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, processors);
    const vl_matmul *matmul = c.matmul;
    uint32_t out_alignment = alignment(matmul->out);
    if (matmul->bias.data)
        out_alignment = VL_MIN(out_alignment, alignment(matmul->bias));
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulPreferenceInit(&preference);
    set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(LIBRARY_BYTES));
    set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(matmul->b));
    set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(matmul->a));
    set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, VL_MIN(alignment(c.addend), out_alignment));
    set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, VL_MIN(alignment(c.addend), out_alignment));
    cublasLtMatmulHeuristicResult_t results[BEST_RANKED];
    int found = 0;
    if (cublasLtMatmulAlgoGetHeuristic(c.matmuls->library, &c.operation, &c.a, &c.b, &c.c, &c.d, &preference,
                                       wanted, results, &found) != CUBLAS_STATUS_SUCCESS)
        return 0;
    for (int i = 0; i < found; i++)
        candidates[i] = {results[i].algo, processors};
    return found;
}

int find_contestants(call &c, candidate *candidates)
{
    int count = find_candidates(c, candidates, BEST_RANKED), processors = vl_cuda_state(c.k)->processors;
    for (int spared : SPARED)
        if (count > 0 && 2 * spared < processors)
            count += find_candidates(c, candidates + count, 1, processors - spared);
    return count;
}

cublasStatus_t run(call &c, const candidate *chosen)
{
    set(c, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, chosen->processors);
    const vl_matmul *matmul = c.matmul;
    float scale = matmul->scale == 0 ? 1 : matmul->scale, keep = matmul->addend.data ? 1 : 0;
    return cublasLtMatmul(c.matmuls->library, &c.operation, &scale, matmul->b.data, &c.a, matmul->a.data,
                          &c.b, &keep, c.addend.data, &c.c, matmul->out.data, &c.d, &chosen->algorithm,
                          c.matmuls->workspace, LIBRARY_BYTES, vl_cuda_stream(c.k));
}

/* Packs differ in their rows, so large sizes share a choice with their neighbours. Not when deterministic:
 * the choice would depend on which came first, and a resumed run would differ. */
shape shape_of(const call &c, bool exact)
{
    const vl_matmul *matmul = c.matmul;
    auto rounded = [exact](int64_t size) { return exact || size < 1024 ? size : vl_round_up(size, 256); };
    int64_t traits = matmul->transpose_a | matmul->transpose_b << 1 | (matmul->addend.data != NULL) << 2 |
                     (matmul->addend.data == matmul->out.data) << 3 | matmul->over_tokens << 4;
    const vl_tensor tensors[] = {matmul->a, matmul->b, matmul->out, c.addend, matmul->bias};
    for (const vl_tensor &x : tensors)
        traits = traits << 10 |
                 (x.data ? x.dtype << 6 | __builtin_ctz(alignment(x)) << 3 | __builtin_ctz(alignment(x, true))
                         : 0x3ff);
    return {rounded(matmul->out.rows), matmul->out.columns, rounded(vl_matmul_depth(matmul)), traits};
}

void end_contest(choice &entry)
{
    for (int i = 0; entry.running && i < entry.running->runs; i++) {
        cudaEventDestroy(entry.running->starts[i]);
        cudaEventDestroy(entry.running->ends[i]);
    }
    free(entry.running);
    entry.running = NULL;
    entry.settled = true;
}

void forget_choices(vl_cuda_matmuls *matmuls)
{
    for (choice &entry : matmuls->choices) {
        end_contest(entry);
        entry = {};
    }
    matmuls->used = 0;
}

bool is_large(const shape &key, double flops)
{
    return flops >= LEAST_CONTEST_FLOPS ||
           VL_MIN(VL_MIN(key.rows, key.columns), key.depth) >= LEAST_CONTEST_SIDE;
}

choice &choice_for(call &c, double flops)
{
    vl_cuda_matmuls *matmuls = c.matmuls;
    if (matmuls->used > SLOTS / 2)
        forget_choices(matmuls);
    bool deterministic = vl_cuda_state(c.k)->deterministic;
    shape key = shape_of(c, deterministic);
    uint64_t slot = vl_random(vl_random(vl_random(key.traits, key.rows), key.columns), key.depth) % SLOTS;
    while (matmuls->choices[slot].used && memcmp(&matmuls->choices[slot].key, &key, sizeof key) != 0)
        slot = (slot + 1) % SLOTS;
    choice &entry = matmuls->choices[slot];
    if (!entry.used) {
        entry.key = key;
        entry.used = true;
        entry.count = deterministic || !is_large(key, flops) ? find_candidates(c, entry.candidates, 1)
                                                             : find_contestants(c, entry.candidates);
        entry.settled = entry.count < 2;
        matmuls->used++;
    }
    return entry;
}

void judge(choice &entry)
{
    const contest &timed = *entry.running;
    if (cudaEventQuery(timed.ends[timed.runs - 1]) == cudaErrorNotReady)
        return;
    double costs[CANDIDATES] = {};
    for (int i = entry.count; i < timed.runs; i++) {
        float ms = 0;
        cudaEventElapsedTime(&ms, timed.starts[i], timed.ends[i]);
        costs[i % entry.count] += ms / timed.flops[i];
    }
    costs[0] *= WINNING_MARGIN;
    for (int i = 1; i < entry.count; i++)
        entry.best = costs[i] < costs[entry.best] ? i : entry.best;
    end_contest(entry);
}

cublasStatus_t run_in_contest(call &c, choice &entry, double flops)
{
    contest &timed = *entry.running;
    int i = timed.runs++;
    timed.flops[i] = flops;
    cudaEventCreate(&timed.starts[i]);
    cudaEventCreate(&timed.ends[i]);
    cudaEventRecord(timed.starts[i], vl_cuda_stream(c.k));
    cublasStatus_t status = run(c, &entry.candidates[i % entry.count]);
    cudaEventRecord(timed.ends[i], vl_cuda_stream(c.k));
    if (status != CUBLAS_STATUS_SUCCESS)
        end_contest(entry);
    return status;
}

cublasStatus_t run_choice(call &c, choice &entry, double flops)
{
    if (!entry.settled && !vl_cuda_state(c.k)->records_graph) {
        if (!entry.running && ++entry.calls > CALLS_BEFORE_CONTEST)
            entry.running = static_cast<contest *>(vl_allocate(1, sizeof(contest)));
        if (entry.running && entry.running->runs < ROUNDS * entry.count)
            return run_in_contest(c, entry, flops);
        if (entry.running)
            judge(entry);
    }
    return entry.count > 0 ? run(c, &entry.candidates[entry.best]) : CUBLAS_STATUS_NOT_SUPPORTED;
}

} // namespace

bool vl_cuda_library_matmul(const vl_kernels *k, const vl_matmul *matmul)
{
    call c = {k, vl_cuda_state(k)->matmuls, matmul, matmul->addend.data ? matmul->addend : matmul->out};
    describe(c);
    double flops = 2.0 * double(matmul->out.rows * matmul->out.columns) * double(vl_matmul_depth(matmul));
    cublasStatus_t status = run_choice(c, choice_for(c, flops), flops);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) {
        /* A neighbour's algorithm need not suit these very sizes. */
        candidate own;
        status = find_candidates(c, &own, 1) ? run(c, &own) : CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (status != CUBLAS_STATUS_SUCCESS && status != CUBLAS_STATUS_NOT_SUPPORTED)
        vl_cuda_fail(k, "matmul", cublasLtGetStatusString(status));
    return status != CUBLAS_STATUS_NOT_SUPPORTED;
}

vl_cuda_matmuls *vl_cuda_create_matmuls(const vl_kernels *k)
{
    vl_cuda_matmuls *matmuls = static_cast<vl_cuda_matmuls *>(vl_allocate(1, sizeof *matmuls));
    matmuls->workspace = static_cast<char *>(vl_cuda_state(k)->scratch) + VL_CUDA_SCRATCH_BYTES;
    cublasStatus_t status = cublasLtCreate(&matmuls->library);
    if (status != CUBLAS_STATUS_SUCCESS)
        vl_cuda_fail(k, "starting cuBLASLt", cublasLtGetStatusString(status));
    return matmuls;
}

void vl_cuda_destroy_matmuls(vl_cuda_matmuls *matmuls)
{
    forget_choices(matmuls);
    if (matmuls->library)
        cublasLtDestroy(matmuls->library);
    free(matmuls);
}
