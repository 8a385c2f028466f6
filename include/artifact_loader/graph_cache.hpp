// Relaunches an op's kernels as a graph with new arguments, which costs the host far less.
//
// A graph holds no results and takes all of its arguments from each call, so it shares nothing
// between calls. Launches of one graph run one after another, which is why each stream has its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "artifact_loader/backend.hpp"

namespace artifact_loader {

class GraphCache {
 public:
  static inline std::atomic<bool> enabled{true};

  // False if the batch is left for the caller to launch plainly.
  bool launch(Backend& backend, int device, const Batch& batch, Stream stream) {
    if (!enabled.load(std::memory_order_relaxed) || !suits(batch)) return false;
    std::unique_lock lock(mutex_, std::try_to_lock);  // The holder may be waiting on a full queue.
    if (!lock) return false;
    const Route wanted{stream, batch.kernel_mask, static_cast<uint32_t>(batch.fill_count)};
    auto [graphs, known_route] = routes_.find(wanted);
    if (!known_route) graphs = {};
    auto [cached, known_grids] = graphs.find(hash_of_grids(batch));
    // A new grid costs the driver several times what a new pointer does: for one kernel, all that
    // a graph would save. So each recurring shape has a graph, though any graph can take any shape.
    if (!known_grids && batch.launch_count == 1) return false;
    const std::optional<uint64_t> stream_id = backend.graph_stream_id(stream, device);
    return stream_id && cached.launch(backend, batch, stream, *stream_id);
  }

 private:
  static constexpr uint32_t kCallsBeforeGraph = 32;  // It pays for its making after about as many.
  static constexpr uint32_t kCallsAloneBeforeGraph = 8;
  static constexpr size_t kMaxRoutes = 32, kMaxShapes = 8;
  static constexpr int kMaxInProcess = 1024;

  // When it is full, a new key takes over the value of the key that has gone unused for longest.
  template <typename Key, typename Value, size_t kMax>
  class Recent {
   public:
    // The value, and whether it was this key's already.
    std::pair<Value&, bool> find(const Key& key) {
      for (Item& item : items_) {
        if (item.key == key) return use(item, true);
      }
      if (items_.size() < kMax) return use(items_.emplace_back(Item{key, 0, {}}), false);
      Item& oldest = *std::min_element(items_.begin(), items_.end(), [](Item& one, Item& other) {
        return one.last_use < other.last_use;
      });
      oldest.key = key;
      return use(oldest, false);
    }

   private:
    struct Item {
      Key key;
      uint64_t last_use;
      Value value;
    };

    std::pair<Value&, bool> use(Item& item, bool known) {
      item.last_use = ++clock_;
      return {item.value, known};
    }

    std::vector<Item> items_;
    uint64_t clock_ = 0;
  };

  // What a graph cannot change.
  struct Route {
    Stream stream;
    uint32_t kernel_mask, fill_count;

    bool operator==(const Route& other) const {
      return stream == other.stream && kernel_mask == other.kernel_mask &&
             fill_count == other.fill_count;
    }
  };

  class Cached {
   public:
    bool launch(Backend& backend, const Batch& batch, Stream stream, uint64_t stream_id) {
      if (stream_id != stream_id_) *this = {};  // The handle is another stream's now.
      stream_id_ = stream_id;
      if (!graph_ && ++calls_ == kCallsBeforeGraph) record(backend, batch, stream);
      if (!graph_) return false;
      if (graph_->relaunch(batch, stream)) return true;
      graph_.reset();  // The count of calls is past the mark, so no other is made.
      return false;
    }

   private:
    struct Uncount {
      void operator()(Graph* graph) const {
        --in_process_;
        delete graph;
      }
    };

    void record(Backend& backend, const Batch& batch, Stream stream) {
      if (++in_process_ <= kMaxInProcess) {
        graph_.reset(backend.record(batch, stream).release());
      } else {
        calls_ = 0;  // Others may have made room by the next time.
      }
      if (!graph_) --in_process_;
    }

    uint64_t calls_ = 0, stream_id_ = 0;
    std::unique_ptr<Graph, Uncount> graph_;
  };

  // A graph would end the overlap that a programmatic launch asks for, and fixes other attributes.
  static bool suits(const Batch& batch) {
    const bool alone = has_been_alone();
    return batch.suits_graphs && batch.launch_count > (alone ? 0 : 1) &&
           std::none_of(batch.launches, batch.launches + batch.launch_count,
                        [](const Launch& launch) { return launch.has_attributes(); });
  }

  // While threads take turns in the driver, one kernel is faster launched plainly. A race here
  // changes only which way a launch goes.
  static bool has_been_alone() {
    constexpr auto kRelaxed = std::memory_order_relaxed;
    const std::thread::id self = std::this_thread::get_id();
    const uint32_t calls = last_thread_.load(kRelaxed) == self ? calls_alone_.load(kRelaxed) : 0;
    if (calls == kCallsAloneBeforeGraph) return true;
    last_thread_.store(self, kRelaxed);
    calls_alone_.store(calls + 1, kRelaxed);
    return false;
  }

  static uint64_t hash_of_grids(const Batch& batch) {
    uint64_t hash = 0;
    for (size_t at = 0; at < batch.launch_count; ++at) {
      for (uint32_t size : batch.launches[at].grid) hash = (hash + size) * 0x9e3779b97f4a7c15;
    }
    return hash;
  }

  static inline std::atomic<int> in_process_{0};
  static inline std::atomic<std::thread::id> last_thread_{std::thread::id()};
  static inline std::atomic<uint32_t> calls_alone_{0};
  std::mutex mutex_;
  Recent<Route, Recent<uint64_t, Cached, kMaxShapes>, kMaxRoutes> routes_;
};

}  // namespace artifact_loader
