// Stands in for libnvrtc. The "cubin" and the "PTX" are a shared library from g++, after a line that describes it.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Status { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6 };
constexpr int ARCHITECTURES[] = {52, 75, 80, 86, 89, 90, 120};

struct Program {
    std::string source, log, image;
};

// `asm("text" : "=f"(x) : "r"(y) : "memory")` becomes `SIM_ASM("text", sim::out(x), sim::in(y))`.
std::string with_interpreted_ptx(const std::string &source) {
    std::string out;
    for (size_t at = 0; at < source.size();) {
        if (source.compare(at, 5, " asm(") != 0 && source.compare(at, 14, " asm volatile(") != 0) {
            out += source[at++];
            continue;
        }
        at = source.find('(', at) + 1;
        out += " SIM_ASM(";
        bool is_operand = false;
        for (int depth = 1; depth > 0; at++) {
            const char next = source.at(at);
            depth += (next == '(') - (next == ')');
            if (next == '"') {
                const size_t end = source.find('"', at + 1);
                if (!is_operand) out += source.substr(at, end + 1 - at);
                else if (source.at(end + 1) == '(') out += std::strchr("=+", source[at + 1]) ? ", sim::out" : ", sim::in";
                at = end;
            } else if (depth == 1 && (next == ':' || next == ',')) {
                is_operand = true;
            } else {
                out += next;
            }
        }
    }
    return out;
}

// A `sim::Kernel` called NAME_launch for each kernel.
std::string descriptions(const std::string &source) {
    const std::string marker = "__global__ void __launch_bounds__(";
    std::string out;
    for (size_t at = source.find(marker); at != std::string::npos; at = source.find(marker, at + 1)) {
        const size_t name = source.find(") ", at) + 2, open = source.find('(', name), close = source.find(')', open);
        const std::string symbol = source.substr(name, open - name);
        const long count = close == open + 1 ? 0 : std::count(&source[open], &source[close], ',') + 1;
        out += "\nextern \"C\" const sim::Kernel " + symbol + "_launch = {[](const unsigned long long *words) { " + symbol + "(";
        for (long n = 0; n < count; n++) out += std::string(n ? ", " : "") + "sim::Word{words[" + std::to_string(n) + "]}";
        out += "); }, " + std::to_string(count) + ", " + std::to_string(std::atoi(&source[at + marker.size()])) + ", SIM_WARP};";
    }
    return out;
}

std::string contents(const std::string &path) {
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

bool succeeds(std::vector<std::string> words, const std::string &log) {
    std::vector<char *> arguments;
    for (std::string &word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
    pid_t child;
    int status = 1;
    if (posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ) == 0) waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    return status == 0;
}

struct Version {
    // No real version has this number, so no cache can mix the two up.
    int major = 13, minor = 99;
};

// A copy of this library called libnvrtc.so.12.4 claims that version.
Version version() {
    Version claimed;
    Dl_info self;
    if (dladdr(ARCHITECTURES, &self)) std::sscanf(std::strrchr(self.dli_fname, '/'), "/libnvrtc.so.%d.%d", &claimed.major, &claimed.minor);
    return claimed;
}

int give(const std::string &text, char *to) { return std::memcpy(to, text.c_str(), text.size() + 1), SUCCESS; }
int give_size(const std::string &text, size_t *size) { return *size = text.size() + 1, SUCCESS; }

}  // namespace

extern "C" {

int nvrtcVersion(int *major, int *minor) { return *major = version().major, *minor = version().minor, SUCCESS; }
int nvrtcGetNumSupportedArchs(int *count) { return *count = std::size(ARCHITECTURES), SUCCESS; }
int nvrtcGetSupportedArchs(int *all) { return std::ranges::copy(ARCHITECTURES, all), SUCCESS; }

int nvrtcCreateProgram(Program **program, const char *source, const char *, int, const char **, const char **) {
    return *program = new Program{source, "", ""}, SUCCESS;
}

int nvrtcCompileProgram(Program *program, int count, const char **options) {
    std::string architecture;
    bool may_contract = true;
    bool is_ptx = false;
    for (const std::string option : std::span(options, count)) {
        if (option.starts_with("--gpu-architecture=")) architecture = option.substr(option.find('_') + 1);
        is_ptx |= option.starts_with("--gpu-architecture=compute_");
        may_contract &= option != "--fmad=false";
    }
    if (architecture.empty() || may_contract) {
        return program->log = "the simulator needs --gpu-architecture and --fmad=false", INVALID_OPTION;
    }
    if (architecture != "90a" && program->source.find("wgmma.") != std::string::npos) {
        return program->log = "wgmma needs sm_90a", COMPILATION;
    }
    std::string work = std::filesystem::temp_directory_path() / "gpu-sim-XXXXXX";
    const char *home = std::getenv("GPU_SIM_FOLDER");
    if (!home || !mkdtemp(work.data())) return program->log = "no folder to compile in; use tests/gpu-sim/run", COMPILATION;
    std::ofstream(work + "/kernels.cpp") << with_interpreted_ptx(program->source) << descriptions(program->source) << '\n';
    // The sanitizers only put in the calls. libcuda.so answers them, in place of their own libraries.
    const bool is_compiled = succeeds(
        {"g++", "-std=c++20", "-Og", "-w", "-pipe", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-fno-exceptions",
         "-fsanitize=thread,alignment,bounds", "--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1",
         "-shared", "-fPIC", "-nostdlib",
         "-D__CUDA_ARCH__=" + std::to_string(10 * std::stoi(architecture)), "-include", std::string(home) + "/kernel.h",
         work + "/kernels.cpp", "-o", work + "/kernels.so", std::string(home) + "/libcuda.so", "-lm", "-lgcc", "-lc"},
        work + "/log");
    const std::string library = contents(work + "/kernels.so");
    program->log = contents(work + "/log");
    program->image = "simulated " + std::to_string(library.size()) + " bytes, release " + std::to_string(version().major) + "." +
                     std::to_string(version().minor) + (is_ptx ? ", ptx " : ", cubin ") + architecture + "\n" + library;
    std::filesystem::remove_all(work);
    return is_compiled ? SUCCESS : COMPILATION;
}

int nvrtcGetProgramLogSize(Program *program, size_t *size) { return give_size(program->log, size); }
int nvrtcGetProgramLog(Program *program, char *log) { return give(program->log, log); }
int nvrtcGetCUBINSize(Program *program, size_t *size) { return give_size(program->image, size); }
int nvrtcGetCUBIN(Program *program, char *image) { return give(program->image, image); }
int nvrtcGetPTXSize(Program *program, size_t *size) { return give_size(program->image, size); }
int nvrtcGetPTX(Program *program, char *image) { return give(program->image, image); }
int nvrtcDestroyProgram(Program **program) { return delete *program, SUCCESS; }
}
