// What the tests of the C API share: assertions, and short ways to make its structs.
#pragma once

#include <heedful.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A pointer to one of Heedful's structs, with these fields set.
#define MAKE(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})

// A pointer to a contiguous tensor of this shape.
#define TENSOR(type, first, ...)                                                                   \
    MAKE(heedful_tensor, .data = (void *)(first), .dtype = (type), .shape = {__VA_ARGS__},         \
         .rank = sizeof((size_t[]){__VA_ARGS__}) / sizeof(size_t))

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s is false in %s. The last error was: %s\n", __FILE__,        \
                    __LINE__, #condition, __func__, heedful_last_error());                         \
            exit(EXIT_FAILURE);                                                                    \
        }                                                                                          \
    } while (0)

#define OK(call) EXPECT((call) == HEEDFUL_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(heedful_last_error(), words))
#define REFUSED(call, words) FAILS(call, HEEDFUL_INVALID, words)
#define CLOSE(value, expected) EXPECT(fabs((value) - (expected)) <= 1e-4 * (1 + fabs(expected)))

static inline heedful_attention *attention_of(const heedful_runtime *runtime,
                                              const heedful_spec *spec) {
    heedful_attention *attention;
    OK(heedful_attention_create(runtime, spec, &attention));
    return attention;
}

static inline heedful_batch *batch_of(const heedful_sequence *sequence) {
    heedful_batch *batch;
    OK(heedful_batch_create(&batch));
    OK(heedful_batch_push(batch, sequence));
    return batch;
}

// Plans and runs one layer, and destroys the batch.
static inline void attend(const heedful_runtime *runtime, const heedful_spec *spec,
                          heedful_batch *batch, const heedful_mask *mask,
                          const heedful_inputs *inputs, const heedful_tensor *out,
                          const heedful_tensor *lse) {
    heedful_attention *attention = attention_of(runtime, spec);
    heedful_plan *plan;
    OK(heedful_plan_create(attention, batch, mask, NULL, &plan));
    heedful_attention_destroy(attention);
    heedful_batch_destroy(batch);
    OK(heedful_plan_run(plan, inputs, out, lse));
    heedful_plan_destroy(plan);
}
