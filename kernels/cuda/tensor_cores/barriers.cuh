/* How the warps of a block, each with its own role, hand buffers in shared memory to each other. */
#pragma once

#include "kernels/cuda/tensor_cores/fragments.cuh"

namespace hopper
{

using namespace tensor_cores;

constexpr int GROUP_THREADS = 128; /* four warps, which share a role */

/* By way of a shuffle, the compiler knows that the whole warp has this value, and keeps it in a uniform
 * register, which is where wgmma takes its descriptors from. */
__device__ inline int uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

template <int REGISTERS> __device__ void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> __device__ void claim_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Lets wgmma and the copy engine see what this thread has written to shared memory, and what it has awaited
 * on a barrier. */
__device__ inline void publish_shared_writes()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct barrier {
    uint64_t state;

    __device__ void initialise(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    /* One arrival for the whole warp. */
    __device__ void arrive()
    {
        if (lane() == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* The same, once wgmma can see what the warp has written. */
    __device__ void arrive_after_writes()
    {
        publish_shared_writes();
        __syncwarp();
        arrive();
    }

    /* One thread's arrival, after which the phase also waits for copies of so many bytes. */
    __device__ void arrive_expecting(int bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    __device__ void await_phase(uint32_t parity)
    {
        asm volatile("{\n"
                     ".reg .pred passed;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 passed, [%0], %1;\n"
                     "@!passed bra again;\n"
                     "}" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* Guards a ring of buffers. Writers and readers each count the buffers that have gone round, from 0. */
template <int STAGES> struct ring {
    barrier fulls[STAGES], empties[STAGES];

    __device__ void initialise(int writers, int reading_warps)
    {
        for (int stage = 0; stage < STAGES; stage++) {
            fulls[stage].initialise(writers);
            empties[stage].initialise(reading_warps);
        }
    }

    /* Returns the barrier on which writers arrive once they have filled the buffer. */
    __device__ barrier &await_empty(uint32_t count)
    {
        empties[count % STAGES].await_phase(count / STAGES % 2 ^ 1);
        return fulls[count % STAGES];
    }

    __device__ void await_full(uint32_t count)
    {
        fulls[count % STAGES].await_phase(count / STAGES % 2);
    }

    __device__ void release(uint32_t count)
    {
        empties[count % STAGES].arrive();
    }
};

/* Makes GROUPS groups start their matmuls in rotation, so that one's softmax runs under another's matmuls.
 */
template <int GROUPS> struct turns {
    int group;

    __device__ explicit turns(int group) : group(group)
    {
        if (group == GROUPS - 1)
            pass();
    }

    __device__ void take() const
    {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * GROUP_THREADS) : "memory");
    }

    __device__ void pass() const
    {
        asm volatile("bar.arrive %0, %1;" ::"r"(group == GROUPS - 1 ? 1 : 2 + group), "n"(2 * GROUP_THREADS)
                     : "memory");
    }
};

} // namespace hopper
