// A stand-in for libcuda: the entry points that Heedful calls, on host memory, with no queue.
//
// It refuses what the real driver would: a call with no current context, too much shared memory,
// and waiting on a stream that is being captured. HEEDFUL_EMULATED_SM picks the architecture, and
// HEEDFUL_EMULATED_CUDA the major version. Kernels may be given any host pointer.

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "block.h"
#include "guarded.h"
#include "image.h"

namespace {

enum Result {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  LAUNCH_FAILED = 719,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_IMPLICIT = 906,
};

constexpr size_t MEMORY_BYTES = 16ull << 30;

struct Function {
  const emulator::Kernel* kernel;  // Null in a real CUBIN, which loads but cannot run.
  unsigned shared_limit = 48 << 10;
};

struct Module {
  int file = -1;
  void* library = nullptr;
  std::list<Function> functions;
};

struct Launch {
  const Function* function;
  emulator::Index grid;
  unsigned threads, shared_bytes;
  std::vector<std::string> arguments;
};

using Graph = std::vector<Launch>;

struct Stream {
  // Whether it is ordered with the default stream.
  bool is_blocking = false;
  // Its memory is kept, so that a later use is an error and not a crash.
  bool is_destroyed = false;
  Graph* capture = nullptr;
  std::atomic<unsigned long> launches = 0;
  // The stream that it last waited for.
  const Stream* follows = nullptr;
};

struct Event {
  const Stream* stream = nullptr;
};

int the_context;
thread_local std::vector<void*> contexts;
thread_local const char* last_fault = "";
std::mutex allocations_lock;
std::map<char*, std::unique_ptr<Guarded>, std::greater<>> allocations;
// The start and the size of each allocation of pinned host memory.
std::map<const char*, size_t, std::greater<>> pinned;
thread_local unsigned long waits;
// Captures that this thread has open on blocking streams.
thread_local int blocking_captures;

// The handles 0, 1 and 2 name the default streams.
Stream& named(Stream* handle) {
  static Stream default_stream;
  return reinterpret_cast<uintptr_t>(handle) <= 2 ? default_stream : *handle;
}

int setting(const char* name, int otherwise) {
  const char* chosen = std::getenv(name);
  return chosen ? std::atoi(chosen) : otherwise;
}

int architecture() { return setting("HEEDFUL_EMULATED_SM", 90); }

// From the table of compute capabilities in the CUDA programming guide.
int shared_limit() {
  const int sm = architecture();
  return (sm == 80 || sm == 87 ? 163 : sm >= 90 && sm < 120 ? 227 : 99) << 10;
}

bool is_capturing(Stream* stream) { return named(stream).capture; }

Guarded* allocation_of(char* address, size_t bytes) {
  const std::lock_guard guard(allocations_lock);
  const auto found = allocations.lower_bound(address);
  if (found == allocations.end()) return nullptr;
  return address - found->first + bytes <= found->second->size ? found->second.get() : nullptr;
}

Result run(Launch launch) {
  std::vector<void*> arguments;
  for (std::string& argument : launch.arguments) arguments.push_back(argument.data());
  const char* fault = emulator::run(*launch.function->kernel, arguments.data(), launch.grid,
                                    launch.threads, launch.shared_bytes, architecture());
  if (fault) last_fault = fault;
  return fault ? LAUNCH_FAILED : SUCCESS;
}

template <class T, class Value>
Result give(T* to, Value value) {
  *to = value;
  return SUCCESS;
}

template <class T>
Result destroy(T* object) {
  delete object;
  return SUCCESS;
}

}  // namespace

#define REQUIRE(condition, error) \
  if (!(condition)) return error
#define REQUIRE_CONTEXT() REQUIRE(!contexts.empty(), INVALID_CONTEXT)
#define REQUIRE_ALIVE(stream) REQUIRE(!named(stream).is_destroyed, INVALID_HANDLE)
#define REQUIRE_UNCAPTURED(stream) \
  REQUIRE_CONTEXT();               \
  REQUIRE_ALIVE(stream);           \
  REQUIRE(!is_capturing(stream), CAPTURE_UNSUPPORTED)

extern "C" {

// Kernels are linked to nothing, and find the emulated block's functions in the global scope.
Result cuInit(unsigned) {
  Dl_info self;
  dladdr(&the_context, &self);
  return dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL) ? SUCCESS : NOT_FOUND;
}

Result cuGetErrorString(Result error, const char** text) {
  return give(text, error == LAUNCH_FAILED ? last_fault : "refused by the emulator");
}

Result cuDriverGetVersion(int* version) {
  return give(version, 1000 * setting("HEEDFUL_EMULATED_CUDA", 13));
}

Result cuDeviceGetCount(int* count) { return give(count, 1); }
Result cuDeviceGet(int* device, int) { return give(device, 0); }
Result cuDeviceTotalMem_v2(size_t* bytes, int) { return give(bytes, MEMORY_BYTES); }

Result cuDeviceGetName(char* name, int size, int) {
  std::snprintf(name, size, "Heedful's CUDA emulator");
  return SUCCESS;
}

Result cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 16: return give(value, 1);  // Multiprocessors.
    case 75: return give(value, architecture() / 10);
    case 76: return give(value, architecture() % 10);
    case 97: return give(value, shared_limit());
    case 115: return give(value, 1);  // Memory pools.
    default: return INVALID_VALUE;
  }
}

Result cuDevicePrimaryCtxRetain(void** context, int) { return give(context, &the_context); }
Result cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }

Result cuCtxPushCurrent_v2(void* context) {
  REQUIRE(context == &the_context, INVALID_CONTEXT);
  contexts.push_back(context);
  return SUCCESS;
}

Result cuCtxPopCurrent_v2(void** context) {
  REQUIRE_CONTEXT();
  contexts.pop_back();
  return give(context, &the_context);
}

Result cuCtxGetDevice(int* device) {
  REQUIRE_CONTEXT();
  return give(device, 0);
}

Result cuStreamCreate(Stream** stream, unsigned flags) {
  REQUIRE_CONTEXT();
  return give(stream, new Stream{.is_blocking = flags == 0});
}

Result cuStreamDestroy_v2(Stream* stream) { return give(&stream->is_destroyed, true); }

Result cuStreamSynchronize(Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  ++waits;
  return SUCCESS;
}

Result cuEventCreate(Event** event, unsigned) {
  REQUIRE_CONTEXT();
  return give(event, new Event);
}

Result cuEventDestroy_v2(Event* event) { return destroy(event); }
Result cuEventSynchronize(Event*) { return SUCCESS; }

Result cuEventRecord(Event* event, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  return give(&event->stream, &named(stream));
}

Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  REQUIRE_UNCAPTURED(stream);
  return give(&named(stream).follows, event->stream);
}

Result cuMemAllocAsync(char** address, size_t bytes, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  REQUIRE(bytes <= MEMORY_BYTES, OUT_OF_MEMORY);
  auto memory = std::make_unique<Guarded>(bytes);
  REQUIRE(*address = memory->data, OUT_OF_MEMORY);
  const std::lock_guard guard(allocations_lock);
  allocations[*address] = std::move(memory);
  return SUCCESS;
}

Result cuMemFreeAsync(char* address, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  const std::lock_guard guard(allocations_lock);
  return allocations.erase(address) ? SUCCESS : INVALID_VALUE;
}

Result cuMemAlloc_v2(char** address, size_t bytes) {
  return cuMemAllocAsync(address, bytes, nullptr);
}

Result cuMemFree_v2(char* address) { return cuMemFreeAsync(address, nullptr); }

Result cuMemAllocHost_v2(char** memory, size_t bytes) {
  REQUIRE_CONTEXT();
  ++waits;
  const std::lock_guard guard(allocations_lock);
  pinned[*memory = static_cast<char*>(std::malloc(bytes))] = bytes;
  return SUCCESS;
}

Result cuMemFreeHost(char* memory) {
  const std::lock_guard guard(allocations_lock);
  REQUIRE(pinned.erase(memory), INVALID_VALUE);
  std::free(memory);
  return SUCCESS;
}

Result cuMemsetD8Async(char* address, unsigned char value, size_t bytes, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  Guarded* memory = allocation_of(address, bytes);
  REQUIRE(memory, INVALID_VALUE);
  value == 0 && bytes == memory->size ? memory->zero() : void(std::memset(address, value, bytes));
  return SUCCESS;
}

Result cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  REQUIRE(allocation_of(to, bytes), INVALID_VALUE);
  std::memcpy(to, from, bytes);
  const std::lock_guard guard(allocations_lock);
  const auto found = pinned.lower_bound(from);
  waits += found == pinned.end() || from - found->first + bytes > found->second;
  return SUCCESS;
}

Result cuMemcpyDtoHAsync_v2(void* to, char* from, size_t bytes, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  REQUIRE(allocation_of(from, bytes), INVALID_VALUE);
  std::memcpy(to, from, bytes);
  return SUCCESS;
}

Result cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  REQUIRE(to + bytes <= from || from + bytes <= to, INVALID_VALUE);
  std::memcpy(to, from, bytes);
  return SUCCESS;
}

Result cuModuleLoadData(Module** loaded, const ImageHeader* image) {
  REQUIRE_CONTEXT();
  if (std::memcmp(image, ELFMAG, SELFMAG) == 0) return give(loaded, new Module);
  REQUIRE(image->magic == ImageHeader::MAGIC, INVALID_IMAGE);
  // The file stays open, since dlopen tells libraries apart by their paths.
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  REQUIRE(write(file, image + 1, image->bytes) == image->bytes, OUT_OF_MEMORY);
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (library) return give(loaded, new Module{file, library, {}});
  close(file);
  return INVALID_IMAGE;
}

Result cuModuleUnload(Module* module) {
  if (module->library) dlclose(module->library), close(module->file);
  return destroy(module);
}

Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const std::string symbol = std::string("emulated_") + name;
  void* kernel = module->library ? dlsym(module->library, symbol.c_str()) : nullptr;
  REQUIRE(kernel || !module->library, NOT_FOUND);
  return give(function, &module->functions.emplace_back(static_cast<emulator::Kernel*>(kernel)));
}

Result cuFuncSetAttribute(Function* function, int attribute, int value) {
  REQUIRE(attribute == /* dynamic shared bytes */ 8 && value <= shared_limit(), INVALID_VALUE);
  return give(&function->shared_limit, value);
}

Result cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                      unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream* stream,
                      char** arguments, void**) {
  REQUIRE_CONTEXT();
  REQUIRE_ALIVE(stream);
  REQUIRE(function->kernel, INVALID_IMAGE);
  REQUIRE(x && y && z && x < 1u << 31 && y < 1u << 16 && z < 1u << 16, INVALID_VALUE);
  REQUIRE(threads_y == 1 && threads_z == 1 && shared_bytes <= function->shared_limit,
          INVALID_VALUE);
  Launch launch{function, {x, y, z}, threads, shared_bytes, {}};
  for (const unsigned* bytes = function->kernel->argument_bytes; *bytes; ++bytes) {
    launch.arguments.emplace_back(*arguments++, *bytes);
  }
  ++named(stream).launches;
  if (!is_capturing(stream)) return run(std::move(launch));
  stream->capture->push_back(std::move(launch));
  return SUCCESS;
}

Result cuStreamIsCapturing(Stream* stream, int* status) {
  REQUIRE_ALIVE(stream);
  REQUIRE(stream || blocking_captures == 0, CAPTURE_IMPLICIT);
  return give(status, is_capturing(stream));
}

Result cuStreamBeginCapture_v2(Stream* stream, int) {
  REQUIRE_UNCAPTURED(stream);
  REQUIRE(&named(stream) == stream, CAPTURE_UNSUPPORTED);
  blocking_captures += stream->is_blocking;
  return give(&stream->capture, new Graph);
}

Result cuStreamEndCapture(Stream* stream, Graph** graph) {
  REQUIRE(is_capturing(stream), ILLEGAL_STATE);
  blocking_captures -= stream->is_blocking;
  *graph = stream->capture;
  return give(&stream->capture, nullptr);
}

Result cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  REQUIRE_CONTEXT();
  return give(executable, new Graph(*graph));
}

Result cuGraphLaunch(Graph* executable, Stream* stream) {
  REQUIRE_UNCAPTURED(stream);
  for (const Launch& launch : *executable) {
    if (const Result result = run(launch)) return result;
  }
  return SUCCESS;
}

Result cuGraphDestroy(Graph* graph) { return destroy(graph); }
Result cuGraphExecDestroy(Graph* executable) { return destroy(executable); }

// For tests: the kernels that were launched or captured on a stream, whether it has waited for
// another, and how often a real driver might have made this thread wait for a stream.
unsigned long emulatorLaunches(Stream* stream) { return named(stream).launches; }
bool emulatorFollows(Stream* stream, Stream* other) {
  return named(stream).follows == &named(other);
}
unsigned long emulatorWaits() { return waits; }
unsigned long emulatorCopiedBytes() { return emulator::counts().copied_bytes; }
unsigned long emulatorBusyBlocks() { return emulator::counts().busy_blocks; }

}  // extern "C"
