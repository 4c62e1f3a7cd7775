// On CUDA, tensors may be the caller's own memory, and work goes to the caller's stream: a graph
// that is captured there does the layer, and follows a refill.

#include "../harness.h"

// The few calls of the driver that are used, so that no toolkit is needed.
int cuDeviceGet(int *device, int index);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxPushCurrent_v2(void *context);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemFree_v2(void *address);
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream);
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes, void *stream);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamDestroy_v2(void *stream);
int cuStreamSynchronize(void *stream);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int cuGraphLaunch(void *executable, void *stream);
int cuGraphExecDestroy(void *executable);
int cuGraphDestroy(void *graph);

#define CUDA(call) EXPECT((call) == 0)

enum { KEYS = 8, DIM = 64 };

static void *stream;

static void *on_device(const void *data, size_t bytes) {
    void *address;
    CUDA(cuMemAlloc_v2(&address, bytes));
    CUDA(cuMemcpyHtoDAsync_v2(address, data, bytes, stream));
    return address;
}

static float first_of(void *address) {
    float value;
    CUDA(cuMemcpyDtoHAsync_v2(&value, address, sizeof value, stream));
    CUDA(cuStreamSynchronize(stream));
    return value;
}

int main(void) {
    heedful_runtime *runtime;
    OK(heedful_runtime_create(MAKE(heedful_runtime_options, .device = "cuda"), &runtime));
    int device;
    void *context, *graph, *executable;
    CUDA(cuDeviceGet(&device, 0));
    CUDA(cuDevicePrimaryCtxRetain(&context, device));
    CUDA(cuCtxPushCurrent_v2(context));
    CUDA(cuStreamCreate(&stream, 0));
    OK(heedful_runtime_set_cuda_stream(runtime, stream));

    // Every key scores the same and key j has the value j, so the output is their mean.
    static float zeros[KEYS][DIM], values[KEYS][DIM];
    for (int key = 0; key < KEYS; key++) {
        values[key][0] = (float)key;
    }
    void *qk = on_device(zeros, sizeof zeros), *v = on_device(values, sizeof values);
    void *out = on_device(zeros, sizeof zeros[0]);

    heedful_attention *attention = attention_of(
        runtime,
        MAKE(heedful_spec, .q_heads = 1, .kv_heads = 1, .head_dim = DIM, .dtype = HEEDFUL_F32));
    heedful_batch *batch = batch_of(MAKE(heedful_sequence, .query_len = 1, .seq_len = KEYS));
    heedful_plan *plan;
    OK(heedful_plan_create(attention, batch, NULL, NULL, &plan));

    CUDA(cuStreamBeginCapture_v2(stream, 0));
    OK(heedful_plan_run(plan,
                        MAKE(heedful_inputs, .q = TENSOR(HEEDFUL_F32, qk, 1, 1, DIM),
                             .k = TENSOR(HEEDFUL_F32, qk, KEYS, 1, DIM),
                             .v = TENSOR(HEEDFUL_F32, v, KEYS, 1, DIM)),
                        TENSOR(HEEDFUL_F32, out, 1, 1, DIM), NULL));
    CUDA(cuStreamEndCapture(stream, &graph));
    EXPECT(first_of(out) == 0);

    CUDA(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CUDA(cuGraphLaunch(executable, stream));
    CLOSE(first_of(out), 3.5);

    OK(heedful_batch_clear(batch));
    OK(heedful_batch_push(batch, MAKE(heedful_sequence, .query_len = 1, .seq_len = 5)));
    OK(heedful_plan_refill(plan, batch));
    CUDA(cuGraphLaunch(executable, stream));
    CLOSE(first_of(out), 2.0);

    CUDA(cuGraphExecDestroy(executable) || cuGraphDestroy(graph));
    heedful_plan_destroy(plan);
    heedful_batch_destroy(batch);
    heedful_attention_destroy(attention);
    heedful_runtime_destroy(runtime);
    CUDA(cuMemFree_v2(qk) || cuMemFree_v2(v) || cuMemFree_v2(out) || cuStreamDestroy_v2(stream));
    return 0;
}
