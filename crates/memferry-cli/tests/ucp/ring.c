/* Messages of many sizes, a derived datatype, a collective and one-sided calls, all checked. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(MPI_COMM_WORLD, 1)

enum { MOST = 1 << 20 };
static int out[MOST], in[MOST], rank, ranks, next, previous;

static void messages(void) {
    for (int count = 1; count <= MOST; count *= 16) {
        for (int i = 0; i < count; i++) out[i] = rank + i + count;
        MPI_Sendrecv(out, count, MPI_INT, next, 1, in, count, MPI_INT, previous, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) CHECK(in[i] == previous + i + count);
    }
    MPI_Datatype every_other;
    MPI_Type_vector(MOST / 2, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Request request;
    MPI_Status status;
    MPI_Issend(out, 1, every_other, next, 2, MPI_COMM_WORLD, &request);
    MPI_Probe(MPI_ANY_SOURCE, 2, MPI_COMM_WORLD, &status);
    MPI_Recv(in, MOST / 2, MPI_INT, status.MPI_SOURCE, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < MOST / 2; i++) CHECK(in[i] == previous + 2 * i + MOST);
    MPI_Type_free(&every_other);

    int sum;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == ranks * (ranks - 1) / 2);
}

static void one_sided(void) {
    long words[2] = {0, -1}, one = 1, mine = rank, got;
    MPI_Win window;
    MPI_Win_create(words, sizeof words, sizeof *words, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < 10; i++) {
        MPI_Fetch_and_op(&one, &got, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
    }
    MPI_Put(&mine, 1, MPI_LONG, next, 1, 1, MPI_LONG, window);
    MPI_Win_flush(next, window);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Get(&got, 1, MPI_LONG, 0, 0, 1, MPI_LONG, window);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    CHECK(got == 10 * ranks && words[1] == previous);
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    messages();
    one_sided();
    printf("rank %d is right\n", rank);
    return MPI_Finalize();
}
