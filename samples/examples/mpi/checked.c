// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * An MPI job that checks all its data: ping-pong, all-reduce and one-sided operations.
 * Run it with two or more ranks.
 */

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>

/* 256 KiB, which is large enough for the rendezvous protocols. */
#define WORDS 32768

static int rank, ranks;
static uint64_t out[WORDS], in[WORDS];

/* Test data that depends on its position and on a seed. */
static uint64_t word(int seed, int index)
{
	return (((uint64_t)(seed + 1) << 32) + index) * 0x9e3779b97f4a7c15;
}

static void fill(uint64_t *words, int count, int seed)
{
	for (int i = 0; i < count; i++)
		words[i] = word(seed, i);
}

static void expect(const char *what, int index, uint64_t found, uint64_t wanted)
{
	if (found == wanted)
		return;
	fprintf(stderr, "rank %d, %s: word %d is %#lx, not %#lx\n", rank, what, index, found, wanted);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check(const char *what, const uint64_t *words, int count, int seed)
{
	for (int i = 0; i < count; i++)
		expect(what, i, words[i], word(seed, i));
}

static void report(const char *what)
{
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%s: correct on %d ranks\n", what, ranks);
}

/* Rank 0 exchanges messages with each other rank, at sizes from 8 bytes up. */
static void ping_pong(void)
{
	for (int peer = 1; peer < ranks; peer++) {
		int other = rank == 0 ? peer : 0;

		if (rank != 0 && rank != peer)
			continue;
		for (int count = 1; count <= WORDS; count *= 8) {
			int seed = count * ranks + peer;

			fill(out, count, 2 * seed + (rank != 0));
			if (rank == 0)
				MPI_Send(out, count, MPI_UINT64_T, other, 0, MPI_COMM_WORLD);
			MPI_Recv(in, count, MPI_UINT64_T, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			check("ping-pong", in, count, 2 * seed + (rank == 0));
			if (rank != 0)
				MPI_Send(out, count, MPI_UINT64_T, other, 0, MPI_COMM_WORLD);
		}
	}
	report("ping-pong");
}

static void all_reduce(void)
{
	fill(out, WORDS, rank);
	MPI_Allreduce(out, in, WORDS, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < WORDS; i++) {
		uint64_t sum = 0;

		for (int r = 0; r < ranks; r++)
			sum += word(r, i);
		expect("all-reduce", i, in[i], sum);
	}
	report("all-reduce");
}

/* Each rank writes to the next one's window, reads the previous one's, and adds to rank 0's counter. */
static void one_sided(void)
{
	int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
	uint64_t *window, one = 1, ticket, tickets[ranks];
	MPI_Win win;

	MPI_Win_allocate((WORDS + 1) * sizeof(one), sizeof(one), MPI_INFO_NULL, MPI_COMM_WORLD,
			 &window, &win);
	window[WORDS] = 0;
	fill(out, WORDS, ranks + rank);
	MPI_Win_fence(0, win);
	MPI_Put(out, WORDS, MPI_UINT64_T, next, 0, WORDS, MPI_UINT64_T, win);
	MPI_Win_fence(0, win);
	check("put", window, WORDS, ranks + last);

	MPI_Get(in, WORDS, MPI_UINT64_T, last, 0, WORDS, MPI_UINT64_T, win);
	MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, WORDS, MPI_SUM, win);
	MPI_Win_fence(0, win);
	check("get", in, WORDS, ranks + (last + ranks - 1) % ranks);
	expect("counter", WORDS, window[WORDS], rank == 0 ? ranks : 0);

	MPI_Allgather(&ticket, 1, MPI_UINT64_T, tickets, 1, MPI_UINT64_T, MPI_COMM_WORLD);
	for (int number = 0; number < ranks; number++) {
		int holders = 0;

		for (int r = 0; r < ranks; r++)
			holders += tickets[r] == (uint64_t)number;
		expect("holders of a ticket", number, holders, 1);
	}
	MPI_Win_free(&win);
	report("one-sided");
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (ranks < 2) {
		fprintf(stderr, "this job needs two or more ranks\n");
		MPI_Abort(MPI_COMM_WORLD, 2);
	}
	ping_pong();
	all_reduce();
	one_sided();
	return MPI_Finalize();
}
