// The kernels run on the caller's threads, and give the same bits there.

#include <pthread.h>

#include "harness.h"

enum { THREADS = 3, TOKENS = 128, HEADS = 4, DIM = 64, ELEMENTS = TOKENS * HEADS * DIM };

struct call {
    void (*work)(void *);
    void *job;
};

static void *member(void *argument) {
    struct call *call = argument;
    call->work(call->job);
    return NULL;
}

static void run_on_new_threads(void *jobs, size_t workers, void (*work)(void *), void *job) {
    EXPECT(workers <= THREADS);
    ++*(int *)jobs;
    struct call call = {work, job};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        EXPECT(pthread_create(&threads[i], NULL, member, &call) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        EXPECT(pthread_join(threads[i], NULL) == 0);
    }
}

static void run_nothing(void *jobs, size_t workers, void (*work)(void *), void *job) {
    (void)workers, (void)work, (void)job;
    ++*(int *)jobs;
}

static void self_attend(const heedful_runtime_options *options, float *out) {
    static float x[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++) {
        x[i] = sinf((float)i);
    }
    heedful_runtime *runtime;
    OK(heedful_runtime_create(options, &runtime));
    const heedful_tensor *input = TENSOR(HEEDFUL_F32, x, TOKENS, HEADS, DIM);
    attend(runtime,
           MAKE(heedful_spec, .q_heads = HEADS, .kv_heads = HEADS, .head_dim = DIM,
                .dtype = HEEDFUL_F32),
           batch_of(MAKE(heedful_sequence, .query_len = TOKENS, .seq_len = TOKENS)), NULL,
           MAKE(heedful_inputs, .q = input, .k = input, .v = input),
           TENSOR(HEEDFUL_F32, out, TOKENS, HEADS, DIM), NULL);
    heedful_runtime_destroy(runtime);
}

int main(void) {
    static float alone[ELEMENTS], pooled[ELEMENTS];
    self_attend(MAKE(heedful_runtime_options, .threads = 1), alone);
    for (int is_busy = 0; is_busy < 2; is_busy++) {
        int jobs = 0;
        const heedful_thread_pool *pool =
            MAKE(heedful_thread_pool, .threads = THREADS, .context = &jobs, .wake_nanoseconds = 1,
                 .run = is_busy ? run_nothing : run_on_new_threads);
        memset(pooled, 0, sizeof pooled);
        self_attend(MAKE(heedful_runtime_options, .thread_pool = pool), pooled);
        EXPECT(jobs > 0 && memcmp(alone, pooled, sizeof alone) == 0);
    }
    return 0;
}
