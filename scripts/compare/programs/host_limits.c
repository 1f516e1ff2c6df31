// Times the least that two processes can do to move host memory, and prints the median of its rounds as JSON.
// Usage: host_limits TEST BYTES SECONDS CPU CPU
//   line    half a round trip of one cache line
//   halves  a message, of which the receiver reads one half while the sender writes the other, by process_vm_*
//   tcp     a message through one loopback socket
#define _GNU_SOURCE
#include <err.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LEAST_ROUNDS = 5, MOST_ROUNDS = 1 << 16, PAYLOAD = 0x5a };

static atomic_long *ball;
static bool receives;
static pid_t peer;
static int connection;
static char *buffer;  // At the same address in both processes.
static size_t size;

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

// One round trip. When the receiver returns, the sender has got here too.
static void line(void) {
    static long served;
    if (receives) atomic_store_explicit(ball, ++served, memory_order_release);
    served++;
    while (atomic_load_explicit(ball, memory_order_acquire) != served) {}
    if (!receives) atomic_store_explicit(ball, ++served, memory_order_release);
}

static void halves(void) {
    struct iovec half = {buffer + (receives ? 0 : size / 2), size / 2};
    ssize_t moved = (receives ? process_vm_readv : process_vm_writev)(peer, &half, 1, &half, 1, 0);
    if (moved != (ssize_t)half.iov_len) err(1, "process_vm_*");
}

static void tcp(void) {
    ssize_t moved = receives ? recv(connection, buffer, size, MSG_WAITALL) : send(connection, buffer, size, 0);
    if (moved != (ssize_t)size) err(1, "tcp");
}

static void connect_over_loopback(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, length) || listen(listener, 1) ||
        getsockname(listener, (void *)&address, &length) || connect(ends[0], (void *)&address, length) ||
        (ends[1] = accept(listener, NULL, NULL)) < 0)
        err(1, "loopback");
}

static void give_up(int number) { _exit(128 + number); }

// The sender plays until it is killed, so if it ends it has failed.
static void fork_sender(char **cpus) {
    int ends[2];
    connect_over_loopback(ends);
    signal(SIGCHLD, give_up);
    pid_t parent = getpid(), child = fork();
    if (child < 0) err(1, "fork");
    receives = child != 0;
    peer = receives ? child : parent;
    connection = ends[receives];
    if (receives) prctl(PR_SET_PTRACER, child);
    else prctl(PR_SET_PDEATHSIG, SIGKILL);
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(atoi(cpus[receives]), &set);
    if (sched_setaffinity(0, sizeof set, &set)) err(1, "processor %s", cpus[receives]);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    if (argc != 6) errx(2, "expected line|halves|tcp BYTES SECONDS CPU CPU");
    void (*step)(void) = !strcmp(argv[1], "line") ? line : !strcmp(argv[1], "halves") ? halves : tcp;
    size = atol(argv[2]);
    ball = mmap(NULL, sizeof *ball, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (ball == MAP_FAILED || posix_memalign((void **)&buffer, 4096, size)) errx(1, "out of memory");
    fork_sender(argv + 4);
    memset(buffer, receives ? 0 : PAYLOAD, size);
    line();

    static double samples[MOST_ROUNDS];
    long steps = step == line ? 1000 : 1 + (32 << 20) / size, rounds = 0;
    double end = now_us() + atof(argv[3]) * 1e6;
    while (!receives || rounds < LEAST_ROUNDS || (now_us() < end && rounds < MOST_ROUNDS)) {
        double start = now_us();
        for (long i = 0; i < steps; i++) step();
        line();
        if (receives) samples[rounds++] = (now_us() - start) / steps / (step == line ? 2 : 1);
    }
    signal(SIGCHLD, SIG_DFL);
    kill(peer, SIGKILL);
    wait(NULL);

    bool verified = step == line || (buffer[0] == PAYLOAD && !memcmp(buffer, buffer + 1, size - 1));
    qsort(samples, rounds, sizeof *samples, ascending);
    printf("{\"median_us\": %f, \"verified\": %s}\n", samples[rounds / 2], verified ? "true" : "false");
}
