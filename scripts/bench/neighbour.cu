/* Preloaded into the trainer, this holds HELD multiprocessors on a stream of the highest priority, as NCCL's
 * kernels do. At the exit it prints the share of the time for which it really held them. */
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace
{

/* Short enough for the trainer's calls that wait for the whole device. */
constexpr uint64_t HOLD_NANOSECONDS = 25'000'000;

__device__ uint64_t nanoseconds()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    return now;
}

/* With all of a multiprocessor's shared memory, a block has it to itself. */
__global__ void hold()
{
    for (uint64_t start = nanoseconds(); nanoseconds() - start < HOLD_NANOSECONDS;)
        __nanosleep(1000);
}

struct neighbour {
    std::atomic<bool> running = true;
    std::thread thread;

    void run()
    {
        int shared_bytes = 0, lowest = 0, highest = 0;
        cudaStream_t stream;
        cudaEvent_t ends[2];
        cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
        cudaFuncSetAttribute(hold, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
        cudaDeviceGetStreamPriorityRange(&lowest, &highest);
        cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest);
        for (cudaEvent_t &end : ends)
            cudaEventCreateWithFlags(&end, cudaEventBlockingSync);
        auto start = std::chrono::steady_clock::now();
        int count = 0;
        for (; running && cudaEventSynchronize(ends[count % 2]) == cudaSuccess; count++) {
            hold<<<HELD, 32, shared_bytes, stream>>>();
            if (cudaGetLastError() != cudaSuccess)
                break;
            cudaEventRecord(ends[count % 2], stream);
        }
        std::chrono::nanoseconds lasted = std::chrono::steady_clock::now() - start;
        fprintf(stderr, "held %d multiprocessors for %.0f%% of the time\n", HELD,
                100.0 * (count - 2) * HOLD_NANOSECONDS / lasted.count());
    }

    neighbour()
    {
        unsetenv("LD_PRELOAD"); /* for the prep child */
        thread = std::thread([this] { run(); });
    }

    ~neighbour()
    {
        running = false;
        thread.join();
    }
} instance;

} // namespace
