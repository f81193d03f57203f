/* The store on a table that behaves as a GPU may: bf16 weights, memory that the host cannot touch, and
 * streams that run only as far as events and waits force them to. Ranks are threads. */
#include "kernels/operations/add.h"
#include "kernels/operations/optimizer.h"
#include "shared/base/random.h"
#include "train/state/load.h"
#include "train/state/optimizer.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <cmocka.h>

enum { MOST_RANKS = 3, UNITS = 4, MOST_VALUES = 1 << 13, PASSES = 2, STEPS = 3 };

typedef struct {
    vl_stream stream;
    size_t count; /* of the operations that must have run there */
} mark;

typedef struct {
    enum { WAIT, COPY, ZERO, ADD, SQUARES, ADAMW, GATHER, SCATTER, REDUCE } kind;
    mark awaited;
    vl_accumulator to;
    vl_tensor from;
    float scale;
    vl_adamw adamw;
} operation;

typedef struct {
    int size;
    pthread_barrier_t barrier;
    char offered[MOST_RANKS][MOST_VALUES * sizeof(float)];
} world;

typedef struct {
    vl_kernels k; /* first, so that a table is its device */
    vl_collectives collectives;
    vl_kernels *cpu;
    world *world;
    int rank;
    vl_stream eager; /* this one runs at once; VL_STREAMS for none */
    void *memory;
    size_t bytes;
    struct {
        operation *items;
        size_t count, capacity, done;
    } queues[VL_STREAMS];
} device;

static vl_tensor bytes_at(const void *data, int64_t count)
{
    return vl_matrix((void *)data, VL_U8, 1, count);
}

static void exchange(device *d, const operation *op)
{
    size_t bytes = (size_t)op->from.columns * vl_dtype_size(op->from.dtype);
    VL_ASSERT(bytes <= sizeof d->world->offered[0]);
    memcpy(d->world->offered[d->rank], op->from.data, bytes);
    pthread_barrier_wait(&d->world->barrier);
    for (int rank = 0; rank < d->world->size; rank++) {
        vl_tensor theirs = vl_matrix(d->world->offered[rank], op->from.dtype, 1, op->from.columns);
        int64_t count = op->to.tensor.columns;
        if (op->kind == GATHER)
            memcpy((char *)op->to.tensor.data + (size_t)rank * bytes, theirs.data, bytes);
        else
            vl_op_add(d->cpu, (vl_accumulator){op->to.tensor, rank == 0},
                      vl_columns(theirs, op->kind == SCATTER ? d->rank * count : 0, count), 1);
    }
    pthread_barrier_wait(&d->world->barrier);
}

static void execute(device *d, const operation *op)
{
    mprotect(d->memory, d->bytes, PROT_READ | PROT_WRITE);
    if (op->kind == COPY)
        memmove(op->to.tensor.data, op->from.data, (size_t)op->from.columns);
    else if (op->kind == ZERO)
        vl_op_zero(d->cpu, op->to.tensor);
    else if (op->kind == ADD)
        vl_op_add(d->cpu, op->to, op->from, op->scale);
    else if (op->kind == SQUARES)
        vl_op_sum_squares(d->cpu, op->to.tensor.data, op->from);
    else if (op->kind == ADAMW)
        vl_op_adamw(d->cpu, &op->adamw);
    else
        exchange(d, op);
    mprotect(d->memory, d->bytes, PROT_NONE);
}

static void run_to(device *d, mark end)
{
    while (d->queues[end.stream].done < end.count) {
        operation op = d->queues[end.stream].items[d->queues[end.stream].done];
        if (op.kind == WAIT)
            run_to(d, op.awaited);
        else
            execute(d, &op);
        d->queues[end.stream].done++;
    }
}

static mark end_of(const device *d, vl_stream stream)
{
    return (mark){stream, d->queues[stream].count};
}

static void queue(const void *table, vl_stream stream, operation op)
{
    device *d = (device *)table;
    VL_PUSH(&d->queues[stream], op);
    if (stream == d->eager)
        run_to(d, end_of(d, stream));
}

/* The store takes device memory once. Fresh memory is not zero. */
static vl_status allocate(const vl_kernels *k, vl_memory kind, int64_t bytes, void **out, vl_error *err)
{
    (void)err;
    device *d = (device *)k;
    if (kind == VL_PINNED_MEMORY) {
        *out = memset(vl_allocate_raw((size_t)bytes, 1), 0xff, (size_t)VL_MIN(bytes, VL_MIB));
        return VL_OK;
    }
    d->bytes = (size_t)bytes;
    *out = d->memory = mmap(NULL, d->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(d->memory, 0xff, d->bytes);
    mprotect(d->memory, d->bytes, PROT_NONE);
    return VL_OK;
}

static void release(const vl_kernels *k, vl_memory kind, void *memory)
{
    if (kind == VL_PINNED_MEMORY)
        free(memory);
    else
        munmap(memory, ((const device *)k)->bytes);
}

static void copy(const vl_kernels *k, vl_stream stream, void *to, const void *from, int64_t bytes)
{
    queue(k, stream, (operation){COPY, .to = {bytes_at(to, bytes)}, .from = bytes_at(from, bytes)});
}

static vl_event *event_create(const vl_kernels *k)
{
    (void)k;
    return vl_allocate(1, sizeof(mark));
}

static void event_destroy(const vl_kernels *k, vl_event *event)
{
    (void)k;
    free(event);
}

static void event_record(const vl_kernels *k, vl_event *event, vl_stream stream)
{
    *(mark *)event = end_of((const device *)k, stream);
}

static void stream_wait(const vl_kernels *k, vl_stream stream, vl_event *event)
{
    queue(k, stream, (operation){WAIT, *(mark *)event});
}

static vl_status host_wait(const vl_kernels *k, vl_event *event, vl_error *err)
{
    (void)err;
    device *d = (device *)k;
    for (vl_stream stream = 0; stream < VL_STREAMS; stream++)
        run_to(d, event ? *(mark *)event : end_of(d, stream));
    return VL_OK;
}

static void zero(const vl_kernels *k, vl_tensor x)
{
    queue(k, VL_COMPUTE_STREAM, (operation){ZERO, .to = {x}});
}

static void add(const vl_kernels *k, vl_accumulator sum, vl_tensor x, float scale)
{
    queue(k, VL_COMPUTE_STREAM, (operation){ADD, .to = sum, .from = x, .scale = scale});
}

static void sum_squares(const vl_kernels *k, double *sum, vl_tensor x)
{
    queue(k, VL_COMPUTE_STREAM, (operation){SQUARES, .to = {bytes_at(sum, sizeof *sum)}, .from = x});
}

static void adamw(const vl_kernels *k, const vl_adamw *update)
{
    queue(k, VL_COMPUTE_STREAM, (operation){ADAMW, .adamw = *update});
}

static const vl_add_kernels queued_adds = {.zero = zero, .add = add};
static const vl_optimizer_kernels queued_updates = {.sum_squares = sum_squares, .adamw = adamw};

static void all_gather(const vl_collectives *c, void *whole, const void *shard, int64_t bytes)
{
    queue(c->state, VL_COLLECTIVE_STREAM,
          (operation){GATHER, .to = {bytes_at(whole, 0)}, .from = bytes_at(shard, bytes)});
}

static void reduce_scatter(const vl_collectives *c, void *shard, const void *whole, vl_dtype dtype,
                           int64_t count)
{
    vl_tensor from = vl_matrix((void *)whole, dtype, 1, count * ((const device *)c->state)->world->size);
    queue(c->state, VL_COLLECTIVE_STREAM,
          (operation){SCATTER, .to = {vl_matrix(shard, dtype, 1, count)}, .from = from});
}

static void all_reduce(const vl_collectives *c, void *values, vl_dtype dtype, int64_t count)
{
    vl_tensor whole = vl_matrix(values, dtype, 1, count);
    queue(c->state, VL_COLLECTIVE_STREAM, (operation){REDUCE, .to = {whole}, .from = whole});
}

/* A model whose gradient is a whole multiple of its weights, so that every order of summing is exact. */

typedef struct {
    device device;
    vl_state_plan plan;
    vl_parameters *parameters;
    vl_store *store;
    vl_optimizer *optimizer;
    float seen[MOST_VALUES]; /* the weights that the last pass read */
    double squares;
} rank_state;

static void declare(vl_unit *unit, vl_parameter_kind kind, int64_t rows, int64_t columns, bool trained)
{
    vl_parameter parameter = {VL_DECODER, kind, rows, columns + 3, 1};
    parameter.pieces[0] =
        (vl_piece){vl_copy_text("piece"), .rows = rows, .columns = columns, .trained = trained};
    vl_unit_add(unit, &parameter);
}

static vl_status read_pattern(void *ones, const vl_chunk *chunk, void *values, vl_dtype dtype, vl_error *err)
{
    (void)err;
    for (int64_t i = 0; i < chunk->part.count; i++) {
        float value = ones ? 1 : (float)((chunk->part.first + i + chunk->piece->rows) % 61 - 30) / 32;
        vl_convert((char *)values + (size_t)i * vl_dtype_size(dtype), dtype, &value, VL_F32, 1);
    }
    return VL_OK;
}

static void open_rank(rank_state *r, bool ones)
{
    device *d = &r->device;
    d->cpu = vl_cpu_kernels(&(vl_kernel_settings){.threads = 1});
    d->k = (vl_kernels){.dtype = VL_BF16,
                        .allocate = allocate,
                        .release = release,
                        .copy = copy,
                        .event_create = event_create,
                        .event_destroy = event_destroy,
                        .event_record = event_record,
                        .stream_wait = stream_wait,
                        .host_wait = host_wait,
                        .add = &queued_adds,
                        .optimizer = &queued_updates};
    d->collectives = (vl_collectives){
        .state = d, .all_reduce = all_reduce, .reduce_scatter = reduce_scatter, .all_gather = all_gather};
    r->parameters = vl_parameters_create();
    for (int u = 0; u < UNITS; u++) {
        vl_unit *unit = vl_parameters_add_unit(r->parameters);
        declare(unit, VL_MATRIX, 23 + u, 29, true);
        declare(unit, VL_BIAS, 1, 150 + u, u != 2);
        declare(unit, VL_MATRIX, 11 + u, 17, u == 1);
    }
    vl_error err;
    VL_ASSERT(vl_store_create(r->parameters, &r->plan, d->rank, &d->k, &d->collectives, &r->store, &err) ==
              VL_OK);
    VL_ASSERT(vl_store_load(r->store, read_pattern, ones ? r : NULL, true, &err) == VL_OK);
    VL_ASSERT(vl_optimizer_create(r->store, &r->optimizer, &err) == VL_OK);
}

static void close_rank(rank_state *r)
{
    host_wait(&r->device.k, NULL, NULL);
    vl_optimizer_destroy(r->optimizer);
    vl_store_destroy(r->store);
    vl_parameters_destroy(r->parameters);
    r->device.cpu->destroy(r->device.cpu);
    for (vl_stream stream = 0; stream < VL_STREAMS; stream++)
        free(r->device.queues[stream].items);
}

static void run_forward(rank_state *r)
{
    float *seen = r->seen;
    for (int u = 0; u < UNITS; u++) {
        vl_unit *unit = r->parameters->units.items[u];
        vl_unit_acquire(unit, VL_FORWARD);
        for (size_t i = 0; i < unit->parameters.count; i++) {
            vl_tensor weights = vl_weights(unit->parameters.items[i]);
            add(&r->device.k, (vl_accumulator){vl_matrix(seen, VL_F32, weights.rows, weights.columns), true},
                weights, 1);
            seen += weights.rows * weights.columns;
        }
        vl_unit_release(unit);
    }
}

/* Unit 0 comes twice, as a tied table does; the first time, unit 3 is held too. */
static void run_backward(rank_state *r, float multiple)
{
    static const int order[] = {0, 3, 2, 1, 0};
    vl_unit **units = r->parameters->units.items;
    vl_unit_acquire(units[3], VL_BACKWARD);
    for (size_t place = 0; place < VL_COUNT(order); place++) {
        vl_unit *unit = units[order[place]];
        if (order[place] != 3)
            vl_unit_acquire(unit, VL_BACKWARD);
        for (size_t i = 0; multiple != 0 && i < unit->parameters.count; i++)
            if (vl_parameter_trained(unit->parameters.items[i]))
                add(&r->device.k, vl_gradient(unit->parameters.items[i]),
                    vl_weights(unit->parameters.items[i]), multiple);
        vl_unit_release(unit);
    }
}

static void update(rank_state *r, int64_t number, double rate)
{
    static const vl_training_options options = {.adam_beta1 = 0.9, .adam_beta2 = 0.999, .adam_epsilon = 1e-8};
    double squares[VL_PARTS];
    vl_error err;
    VL_ASSERT(vl_optimizer_measure(r->optimizer, squares, &err) == VL_OK);
    r->squares = squares[VL_DECODER];
    vl_optimizer_update(r->optimizer,
                        &(vl_update){&options, {rate}, .numbers = {number}, 1, (uint64_t)number});
}

/* The multiples of all ranks add up to 3, and one of three ranks has no gradient at all. */
static void *train_rank(void *context)
{
    static const float multiples[MOST_RANKS][MOST_RANKS] = {{3}, {1, 2}, {2, 0, 1}};
    rank_state *r = context;
    open_rank(r, false);
    for (int step = 1; step <= STEPS; step++) {
        for (int pass = 0; pass < PASSES; pass++) {
            vl_store_begin_pass(r->store, (vl_store_pass){true, pass == 0, pass == PASSES - 1});
            run_forward(r);
            run_backward(r, multiples[r->plan.ranks - 1][r->device.rank] * (float)(pass + step));
            vl_store_end_pass(r->store);
        }
        update(r, step, 0.05);
    }
    run_forward(r);
    close_rank(r);
    return NULL;
}

static rank_state *train(int ranks, int stage, bool offload, vl_stream eager)
{
    world *all = vl_allocate(1, sizeof *all);
    all->size = ranks;
    pthread_barrier_init(&all->barrier, NULL, (unsigned)ranks);
    rank_state *states = vl_allocate((size_t)ranks, sizeof *states);
    pthread_t threads[MOST_RANKS];
    for (int rank = 0; rank < ranks; rank++) {
        states[rank].device = (device){.world = all, .rank = rank, .eager = eager};
        states[rank].plan = (vl_state_plan){ranks, stage, VL_BF16, VL_F32, &vl_adamw_optimizer, offload};
        pthread_create(&threads[rank], NULL, train_rank, &states[rank]);
    }
    for (int rank = 0; rank < ranks; rank++)
        pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&all->barrier);
    free(all);
    return states;
}

static void assert_agree(const rank_state *expected, int ranks, int stage, bool offload, vl_stream eager)
{
    rank_state *states = train(ranks, stage, offload, eager);
    double squares = 0;
    for (int rank = 0; rank < ranks; rank++) {
        assert_memory_equal(states[rank].seen, expected->seen, sizeof expected->seen);
        squares += states[rank].squares;
    }
    assert_float_equal(squares / expected->squares, 1, 1e-6);
    free(states);
}

static void no_order_of_the_streams_changes_the_result(void **state)
{
    (void)state;
    rank_state *expected = train(1, 0, false, VL_COMPUTE_STREAM);
    /* The first weight starts at -7/32, and AdamW takes three steps of a little under 0.05 towards 0. */
    assert_float_equal(expected->seen[0], -7.0 / 32 + 0.14, 0.01);
    for (int ranks = 1; ranks <= MOST_RANKS; ranks++)
        for (int stage = 0; stage <= (ranks > 1 ? 3 : 0); stage++)
            for (vl_stream eager = 0; eager <= VL_STREAMS; eager++)
                for (int offload = 0; offload <= 1; offload++)
                    assert_agree(expected, ranks, stage, offload, eager);
    free(expected);
}

/* A step of 1e-5 is 1/390 of the distance from 1 to the next bf16 below it. */
static void small_updates_add_up(void **state)
{
    (void)state;
    for (int lowered = 0; lowered <= 1; lowered++) {
        rank_state *r = vl_allocate(1, sizeof *r);
        r->plan = (vl_state_plan){1, 0, VL_BF16, lowered ? VL_BF16 : VL_F32, &vl_adamw_optimizer};
        open_rank(r, true);
        vl_store_begin_pass(r->store, (vl_store_pass){true, true, true});
        run_backward(r, 1);
        vl_store_end_pass(r->store);
        for (int64_t number = 1; number <= 1000; number++)
            update(r, number, 1e-5);
        const vl_parameter *matrix = vl_parameters_at(r->parameters, 0);
        vl_chunk all = {
            matrix, matrix->pieces, VL_MASTER, {0, matrix->pieces->rows * matrix->pieces->columns}};
        vl_error err;
        assert_int_equal(vl_store_read(r->store, &all, r->seen, &err), VL_OK);
        double sum = 0;
        for (int64_t i = 0; i < all.part.count; i++)
            sum += r->seen[i];
        assert_float_equal(sum / (double)all.part.count, 0.99, lowered ? 1e-3 : 5e-5);
        close_rank(r);
        free(r);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_order_of_the_streams_changes_the_result),
        cmocka_unit_test(small_updates_add_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
