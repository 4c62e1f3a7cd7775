// A stand-in for libnvrtc, which has g++ compile the same source into a library for the host.
//
// The build defines BUILD_ID, a checksum of the emulator, and puts its headers beside this library.

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <regex>
#include <string>
#include <vector>

#include "image.h"

namespace {

namespace fs = std::filesystem;

enum Result { SUCCESS = 0, COMPILATION = 6, INTERNAL_ERROR = 11 };

constexpr int MAJOR = 12;  // Drivers of either version take it.
constexpr int ARCHITECTURES[] = {80, 86, 87, 89, 90, 100, 120};
// A misaligned access traps, as it does on a GPU.
constexpr char COMPILER[] =
    "g++ -std=c++17 -O1 -march=x86-64-v3 -ffp-contract=off -fno-strict-aliasing -fno-math-errno "
    "-fno-exceptions -fno-gnu-unique -fsanitize=alignment -fsanitize-undefined-trap-on-error "
    "-pipe -fPIC -shared -nostdlib -s -w";

struct Program {
  std::string source, log, image;
};

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string quoted(const fs::path& path) {
  std::string text = "'";
  for (const char c : path.string()) text += c == '\'' ? "'\\''" : std::string(1, c);
  return text + "'";
}

// Finds each kernel: after `void` and any launch bounds, or as the first argument of the macro
// that declares ours.
std::string exports(const std::string& source) {
  static const std::regex kernel(
      R"((?:^|\n)(?:extern "C" __global__ void (?:__launch_bounds__\([^)]+\))?\s*)"
      R"(|STEP_KERNEL\()(\w+))");
  std::string lines;
  for (std::sregex_iterator it(source.begin(), source.end(), kernel), end; it != end; ++it) {
    lines += "\nEMULATE(" + it->str(1) + ")";
  }
  return lines;
}

std::string architecture_in(const std::vector<std::string>& options) {
  static const std::regex option(R"(--gpu-architecture=[a-z]+_(\d+))");
  for (const std::string& each : options) {
    if (std::smatch match; std::regex_match(each, match, option)) return match.str(1);
  }
  return "0";
}

}  // namespace

extern "C" {

// The minor version is no real compiler's, so entries in a disk cache are never mistaken for
// theirs, nor for those of another build of the emulator.
Result nvrtcVersion(int* major, int* minor) {
  *major = MAJOR, *minor = 1000 + BUILD_ID % 1000000000;
  return SUCCESS;
}

Result nvrtcGetNumSupportedArchs(int* count) {
  *count = std::size(ARCHITECTURES);
  return SUCCESS;
}

Result nvrtcGetSupportedArchs(int* list) {
  std::memcpy(list, ARCHITECTURES, sizeof(ARCHITECTURES));
  return SUCCESS;
}

Result nvrtcCreateProgram(Program** program, const char* source, const char*, int, void*, void*) {
  *program = new Program{source, {}, {}};
  return SUCCESS;
}

Result nvrtcDestroyProgram(Program** program) {
  delete *program;
  return SUCCESS;
}

Result nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  const std::string architecture = architecture_in({options, options + count});
  std::string name = fs::temp_directory_path() / "heedful-emulator-XXXXXX";
  if (!mkdtemp(name.data())) return INTERNAL_ERROR;
  const fs::path dir = name;
  std::ofstream(dir / "program.cpp") << program->source << exports(program->source);

  Dl_info self;
  dladdr(COMPILER, &self);
  const fs::path header = fs::absolute(self.dli_fname).parent_path() / "kernel.h";
  const std::string command = "cd " + quoted(dir) + " && " + COMPILER +
                              " -D__CUDA_ARCH__=" + architecture + "0 -include " + quoted(header) +
                              " program.cpp -o program.so >log 2>&1";
  const bool compiled = std::system(command.c_str()) == 0;

  const std::string library = read_file(dir / "program.so");
  const ImageHeader image{ImageHeader::MAGIC, static_cast<long>(library.size())};
  program->image = std::string(reinterpret_cast<const char*>(&image), sizeof(image)) + library;
  program->log = read_file(dir / "log") + '\0';
  fs::remove_all(dir);
  return compiled ? SUCCESS : COMPILATION;
}

#define OUTPUT(Name, field)                                        \
  Result nvrtcGet##Name##Size(Program* program, size_t* size) {    \
    *size = program->field.size();                                 \
    return SUCCESS;                                                \
  }                                                                \
  Result nvrtcGet##Name(Program* program, char* bytes) {           \
    program->field.copy(bytes, program->field.size());             \
    return SUCCESS;                                                \
  }

OUTPUT(ProgramLog, log)
OUTPUT(CUBIN, image)
OUTPUT(PTX, image)

}  // extern "C"
