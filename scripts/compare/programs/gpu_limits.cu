// Times the least that CUDA can do to move GPU memory, up to its completion, and prints the median as JSON.
// Usage: gpu_limits TEST COUNT BYTES SECONDS CPU
//   gather   one kernel that fetches COUNT blocks from another process's pool, at offsets that are drawn anew each time
//   copy     one of COUNT queued copies from that pool
//   to-host  one of COUNT queued copies from our own pool to pinned host memory
#include <cuda_runtime.h>
#include <err.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#define CHECK(call) \
    if (cudaError_t status = (call)) errx(1, "%s: %s", #call, cudaGetErrorString(status))

constexpr size_t POOL_BYTES = 1 << 30, WORD = sizeof(uint4);

struct Span {
    const uint4 *from;
    uint4 *to;
};

__global__ void fill(uint4 *pool, unsigned seed) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x, noise = (index + seed) * 2654435761u;
    pool[index] = make_uint4(index, seed, noise, ~noise);
}

__global__ void gather(const Span *spans, int count, int words) {
    for (int index = blockIdx.x; index < count; index += gridDim.x) {
        Span span = spans[index];
        for (int word = threadIdx.x; word < words; word += blockDim.x) span.to[word] = span.from[word];
    }
}

__global__ void verify(const Span *spans, int words, int *wrong) {
    Span span = spans[blockIdx.x];
    for (int word = threadIdx.x; word < words; word += blockDim.x) {
        uint4 a = span.from[word], b = span.to[word];
        if (a.x != b.x || a.y != b.y || a.z != b.z || a.w != b.w) *wrong = 1;
    }
}

static uint4 *new_pool(unsigned seed) {
    uint4 *pool;
    CHECK(cudaMalloc(&pool, POOL_BYTES));
    fill<<<POOL_BYTES / WORD / 256, 256>>>(pool, seed);
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    return pool;
}

template <class T> static T *new_pinned(size_t count) {
    T *memory;
    CHECK(cudaMallocHost(&memory, count * sizeof(T)));
    std::fill_n(memory, count, T{});
    return memory;
}

// Starts the other process, which must come before any CUDA call. It keeps its pool until this socket closes.
static int fork_owner() {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends)) err(1, "socketpair");
    pid_t child = fork();
    if (child < 0) err(1, "fork");
    close(ends[child ? 1 : 0]);
    if (child) return ends[0];
    cudaIpcMemHandle_t handle;
    CHECK(cudaIpcGetMemHandle(&handle, new_pool(1)));
    _exit(write(ends[1], &handle, sizeof handle) < 0 || read(ends[1], &handle, 1) < 0);
}

static uint4 *map_pool(int owner) {
    cudaIpcMemHandle_t handle;
    if (read(owner, &handle, sizeof handle) != sizeof handle) errx(1, "the other process has gone");
    void *pool;
    CHECK(cudaIpcOpenMemHandle(&pool, handle, cudaIpcMemLazyEnablePeerAccess));
    return static_cast<uint4 *>(pool);
}

// Moves a fresh choice of ids to the front.
static void draw(std::vector<unsigned> &ids, size_t count) {
    static std::mt19937 random;
    for (size_t i = 0; i < count; i++) std::swap(ids[i], ids[i + random() % (ids.size() - i)]);
}

template <class Prepare, class Submit> static double median_us(double seconds, Prepare prepare, Submit submit) {
    using Clock = std::chrono::steady_clock;
    cudaStream_t stream;
    cudaEvent_t done;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreateWithFlags(&done, cudaEventDisableTiming));
    std::vector<double> samples;
    auto end = Clock::now() + std::chrono::duration<double>(seconds);
    while (samples.size() < 9 || Clock::now() < end) {
        prepare();
        auto start = Clock::now();
        submit(stream);
        CHECK(cudaEventRecord(done, stream));
        while (cudaEventQuery(done) == cudaErrorNotReady) {}
        samples.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
    }
    CHECK(cudaStreamSynchronize(stream));
    std::sort(samples.begin(), samples.end());
    return samples[samples.size() / 2];
}

// The kernel reads its table from pinned memory, and filling that is timed, as building a batch is.
static double time_gather(Span pools, Span *spans, int count, int words, double seconds) {
    std::vector<unsigned> sources(POOL_BYTES / WORD / words);
    std::iota(sources.begin(), sources.end(), 0);
    std::vector<unsigned> destinations = sources;
    int multiprocessors;
    CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    int threads = std::clamp((words + 31) / 32 * 32, 64, 256);
    int blocks = std::min(count, multiprocessors * (2048 / threads));
    auto redraw = [&] { draw(sources, count), draw(destinations, count); };
    return median_us(seconds, redraw, [&](cudaStream_t stream) {
        for (int i = 0; i < count; i++)
            spans[i] = {pools.from + size_t{sources[i]} * words, pools.to + size_t{destinations[i]} * words};
        gather<<<blocks, threads, 0, stream>>>(spans, count, words);
    });
}

static double time_copies(Span span, int count, size_t bytes, double seconds) {
    auto queue = [&](cudaStream_t stream) {
        for (int i = 0; i < count; i++) CHECK(cudaMemcpyAsync(span.to, span.from, bytes, cudaMemcpyDefault, stream));
    };
    return median_us(seconds, [] {}, queue) / count;
}

int main(int argc, char **argv) {
    if (argc != 6) errx(2, "expected gather|copy|to-host COUNT BYTES SECONDS CPU");
    std::string test = argv[1];
    int count = atoi(argv[2]), words = atol(argv[3]) / WORD, span_count = test == "gather" ? count : 1;
    if (count < 1 || words < 1 || words * WORD * span_count > POOL_BYTES) errx(2, "that does not fit the pool");
    double seconds = atof(argv[4]);

    int owner = fork_owner();
    uint4 *ours = new_pool(2), *theirs = map_pool(owner);
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(atoi(argv[5]), &set);
    if (sched_setaffinity(0, sizeof set, &set)) err(1, "processor %s", argv[5]);

    Span *spans = new_pinned<Span>(span_count);
    spans[0] = test == "to-host" ? Span{ours, new_pinned<uint4>(words)} : Span{theirs, ours};
    double us = test == "gather" ? time_gather(spans[0], spans, count, words, seconds)
                                 : time_copies(spans[0], count, words * WORD, seconds);

    int *wrong = new_pinned<int>(1);
    verify<<<span_count, 1024>>>(spans, words, wrong);
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    printf("{\"median_us\": %f, \"verified\": %s}\n", us, *wrong ? "false" : "true");
    CHECK(cudaIpcCloseMemHandle(theirs));
    close(owner);
    wait(nullptr);
}
