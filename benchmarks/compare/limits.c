// Prints this machine's best read bandwidth (bytes a second) and float32 FMA rate (operations a
// second) on the given number of threads. It shares no code with the engine's kernels.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

// CHAINS independent sums hide the FMA's latency, and still fit in registers.
#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif

enum { BUFFER_BYTES = 1 << 30, HUGE_PAGE = 1 << 21, FMA_ROUNDS = 1 << 22, REPEATS = 3 };
enum { MOST_STREAMS = 16, LINE_BYTES = 64, PREFETCH_BYTES = 1024 };

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t Words __attribute__((vector_size(VECTOR_BYTES)));

typedef struct {
  pthread_t thread;
  const char* start;
  size_t bytes;
  int streams;
  int prefetches;
  volatile double sink;  // keeps the work from being optimized away
} Job;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// One core reads faster from several places at once, so the job's bytes are cut into streams.
static void* read_memory(void* argument) {
  Job* job = argument;
  const size_t length = job->bytes / job->streams;
  Words sum = {0};
  for (size_t offset = 0; offset < length; offset += LINE_BYTES) {
    for (int stream = 0; stream < job->streams; stream++) {
      const char* line = job->start + stream * length + offset;
      if (job->prefetches) __builtin_prefetch(line + PREFETCH_BYTES, 0, 2);
      for (int at = 0; at < LINE_BYTES; at += VECTOR_BYTES) sum += *(const Words*)(line + at);
    }
  }
  for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(uint64_t); lane++) job->sink += sum[lane];
  return NULL;
}

static void* multiply_add(void* argument) {
  Job* job = argument;
  volatile float half = 0.5f;  // unknown to the compiler, so that it cannot fold the sums
  const Floats zero = {0}, factor = zero + half, term = factor + 1;
  Floats sums[CHAINS];
  for (int chain = 0; chain < CHAINS; chain++) sums[chain] = factor * (float)chain;
  for (int round = 0; round < FMA_ROUNDS; round++) {
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + term;
  }
  Floats total = zero;
  for (int chain = 0; chain < CHAINS; chain++) total += sums[chain];
  for (size_t lane = 0; lane < VECTOR_BYTES / sizeof(float); lane++) job->sink += total[lane];
  return NULL;
}

static double best_seconds(void* (*work)(void*), Job* jobs, int threads, int repeats) {
  double best = 1e9;
  for (int repeat = 0; repeat < repeats; repeat++) {
    const double start = now();
    for (int i = 0; i < threads; i++) {
      if (pthread_create(&jobs[i].thread, NULL, work, &jobs[i])) {
        fputs("cannot start a thread\n", stderr);
        exit(1);
      }
    }
    for (int i = 0; i < threads; i++) pthread_join(jobs[i].thread, NULL);
    const double seconds = now() - start;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(int argc, char** argv) {
  const int threads = argc == 2 ? atoi(argv[1]) : 0;
  if (threads < 1) return fputs("usage: limits THREADS\n", stderr), 2;
  Job* jobs = calloc(threads, sizeof(Job));
  char* buffer = aligned_alloc(HUGE_PAGE, BUFFER_BYTES + HUGE_PAGE);  // with room to prefetch
  if (!jobs || !buffer) return fputs("out of memory\n", stderr), 1;
#ifdef MADV_HUGEPAGE
  madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
#endif
  memset(buffer, 1, BUFFER_BYTES);  // pages that were never written all map to one

  // An odd number of steps, or the streams would all fall in the same cache sets.
  const size_t step = MOST_STREAMS * LINE_BYTES;
  const size_t share = ((BUFFER_BYTES / threads / step - 1) | 1) * step;
  double bandwidth = 0;
  for (int streams = 1; streams <= MOST_STREAMS; streams *= 2) {
    for (int prefetches = 0; prefetches < 2; prefetches++) {
      for (int i = 0; i < threads; i++) {
        jobs[i].start = buffer + i * share;
        jobs[i].bytes = share;
        jobs[i].streams = streams;
        jobs[i].prefetches = prefetches;
      }
      const double rate = share * threads / best_seconds(read_memory, jobs, threads, REPEATS);
      if (rate > bandwidth) bandwidth = rate;
    }
  }

  const double operations = 2.0 * threads * FMA_ROUNDS * CHAINS * (VECTOR_BYTES / sizeof(float));
  printf("%f %f\n", bandwidth, operations / best_seconds(multiply_add, jobs, threads, 5 * REPEATS));
}
