// Stands in for libnccl. Ranks pass messages as files, and every collective is made of those.
//
// Memory is reached through the simulated driver, which refuses a host pointer, an overrun and a missing context.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

extern "C" int cuMemcpyHtoDAsync_v2(void *, const void *, size_t, void *);
extern "C" int cuMemcpyDtoHAsync_v2(void *, const void *, size_t, void *);

namespace {

enum Status { SUCCESS = 0, UNHANDLED_CUDA_ERROR = 1, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
// By ncclDataType_t.
constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8};

struct Id { char path[128]; };

struct Communicator {
    std::string path;
    int size, rank;
    std::vector<unsigned> sent, received;

    std::string file(int from, int to, unsigned number) const {
        return path + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    }

    int send(const char *from, size_t bytes, int peer) {
        std::string message(bytes, 0);
        const int status = cuMemcpyDtoHAsync_v2(message.data(), from, bytes, nullptr);
        const std::string name = file(rank, peer, sent.at(peer)++);
        std::ofstream(name + ".part") << message;
        std::filesystem::rename(name + ".part", name);
        return status ? UNHANDLED_CUDA_ERROR : SUCCESS;
    }

    std::string receive(int peer) {
        const std::string name = file(peer, rank, received.at(peer)++);
        while (!std::filesystem::exists(name)) usleep(100);
        std::stringstream message;
        message << std::ifstream(name).rdbuf();
        std::filesystem::remove(name);
        return message.str();
    }
};

// Between ncclGroupStart and ncclGroupEnd, where the receives wait until all sends are made.
thread_local bool is_grouped;
thread_local std::vector<std::function<int()>> receives;

int store(char *to, const std::string &message, size_t bytes) {
    if (message.size() != bytes) return INVALID_USAGE;
    return cuMemcpyHtoDAsync_v2(to, message.data(), bytes, nullptr) ? UNHANDLED_CUDA_ERROR : SUCCESS;
}

template <class T> void combine(std::string &total, const std::string &other, int operation) {
    for (size_t at = 0; at < std::min(total.size(), other.size()); at += sizeof(T)) {
        T a, b;
        std::memcpy(&a, &total[at], sizeof a), std::memcpy(&b, &other[at], sizeof b);
        a = operation == 0 ? a + b : operation == 1 ? a * b : operation == 2 ? std::max(a, b) : std::min(a, b);
        std::memcpy(&total[at], &a, sizeof a);
    }
}

// Rank `peer` gets the combination of the `count` elements `peer * step` past `from`. With a root, only that one does.
int reduce(const char *from, char *to, size_t count, size_t step, int type, int operation, int root, Communicator *comm) {
    constexpr void (*COMBINE[])(std::string &, const std::string &, int) = {
        nullptr, nullptr, combine<int32_t>, nullptr, combine<int64_t>, nullptr, nullptr, combine<float>, combine<double>};
    if (!COMBINE[type]) return INVALID_ARGUMENT;
    int status = SUCCESS;
    for (int peer = 0; peer < comm->size; peer++) {
        if (root < 0 || peer == root) status |= comm->send(from + peer * step * WIDTHS[type], count * WIDTHS[type], peer);
    }
    if (root >= 0 && root != comm->rank) return status;
    std::string total = comm->receive(0);
    for (int peer = 1; peer < comm->size; peer++) COMBINE[type](total, comm->receive(peer), operation);
    return status | store(to, total, count * WIDTHS[type]);
}

}  // namespace

extern "C" {

const char *ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "a bad pointer or argument"; }

int ncclGetUniqueId(Id *id) {
    static int made;
    const std::string name = "nccl-sim-" + std::to_string(getpid()) + "-" + std::to_string(made++);
    return std::snprintf(id->path, sizeof id->path, "%s", (std::filesystem::temp_directory_path() / name).c_str()), SUCCESS;
}

int ncclCommInitRank(Communicator **comm, int size, Id id, int rank) {
    // What NCCL says when two ranks share a GPU.
    if (std::getenv("GPU_SIM_NO_NCCL")) return INVALID_USAGE;
    return *comm = new Communicator{id.path, size, rank, std::vector<unsigned>(size), std::vector<unsigned>(size)}, SUCCESS;
}

int ncclAllReduce(const char *from, char *to, size_t count, int type, int operation, Communicator *comm, void *) {
    return reduce(from, to, count, 0, type, operation, -1, comm);
}

int ncclReduceScatter(const char *from, char *to, size_t count, int type, int operation, Communicator *comm, void *) {
    return reduce(from, to, count, count, type, operation, -1, comm);
}

int ncclReduce(const char *from, char *to, size_t count, int type, int operation, int root, Communicator *comm, void *) {
    return reduce(from, to, count, 0, type, operation, root, comm);
}

int ncclAllGather(const char *from, char *to, size_t count, int type, Communicator *comm, void *) {
    int status = SUCCESS;
    const size_t bytes = count * WIDTHS[type];
    for (int peer = 0; peer < comm->size; peer++) status |= comm->send(from, bytes, peer);
    for (int peer = 0; peer < comm->size; peer++) status |= store(to + peer * bytes, comm->receive(peer), bytes);
    return status;
}

int ncclBroadcast(const char *from, char *to, size_t count, int type, int root, Communicator *comm, void *) {
    int status = SUCCESS;
    for (int peer = 0; comm->rank == root && peer < comm->size; peer++) status |= comm->send(from, count * WIDTHS[type], peer);
    return status | store(to, comm->receive(root), count * WIDTHS[type]);
}

int ncclGroupStart() { return is_grouped = true, SUCCESS; }

// Outside a group, ranks that all send first would wait for each other for ever.
int ncclSend(const char *from, size_t count, int type, int peer, Communicator *comm, void *) {
    return is_grouped ? comm->send(from, count * WIDTHS[type], peer) : INVALID_USAGE;
}

int ncclRecv(char *to, size_t count, int type, int peer, Communicator *comm, void *) {
    receives.push_back([=] { return store(to, comm->receive(peer), count * WIDTHS[type]); });
    return is_grouped ? SUCCESS : INVALID_USAGE;
}

int ncclGroupEnd() {
    int status = SUCCESS;
    for (const auto &receive : receives) status |= receive();
    return receives.clear(), is_grouped = false, status;
}
}
