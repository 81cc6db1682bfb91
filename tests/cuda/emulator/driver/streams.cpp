#include <algorithm>
#include <chrono>
#include <utility>

#include "emulator/driver/driver.h"

namespace sluice::emulator {
namespace {

// A card's queue is bounded too. This keeps the copies staged for a stream from piling up.
constexpr size_t kMostPendingTasks = 1024;

void append(Tasks& tasks, const Tasks& more) {
  for (const auto& task : more) {
    if (!task->is_taken && std::ranges::find(tasks, task) == tasks.end()) tasks.push_back(task);
  }
}

bool is_done(const Tasks& tasks) {
  return std::ranges::all_of(tasks, [](const auto& task) { return task->is_taken; });
}

[[noreturn]] void invalidate(Capture& capture, CUresult code, const char* why) {
  capture.is_invalidated = true;
  fail(code, "{}", why);
}

// The tail that the stream's next task follows.
Tasks& tail_of(Driver& driver, Stream& stream) {
  if (stream.capture != nullptr) {
    require(!stream.capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier error has invalidated the stream's capture");
    return stream.captured_tail;
  }
  for (const auto& [handle, other] : driver.streams) {
    if (other->device != stream.device || other->is_legacy == stream.is_legacy) continue;
    if (!stream.is_blocking || !other->is_blocking) continue;
    if (other->capture != nullptr) {
      invalidate(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                 "the default stream would wait for a stream that is being captured");
    }
    append(stream.tail, other->tail);
  }
  return stream.tail;
}

// The first query of unfinished work finds it unfinished, and the second finished.
void query(Driver& driver, const Tasks& tasks) {
  const bool was_done = is_done(tasks);
  driver.run(tasks);
  require(was_done, CUDA_ERROR_NOT_READY, "the work has not finished");
}

const Tasks& awaited_tail(Driver& driver, Stream& stream) {
  if (stream.capture != nullptr) {
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "the host cannot wait for a stream that is being captured");
  }
  driver.forbid_during_capture();
  stream.pending = 0;
  return tail_of(driver, stream);
}

const Tasks& awaited_tasks(Driver& driver, const Event& event) {
  if (event.capture != nullptr) {
    invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
  }
  driver.forbid_during_capture();
  return event.recorded;
}

void throw_fault(const Device& device) {
  if (device.fault) throw Error(*device.fault);
}

void wait_for_event(Driver& driver, Stream& stream, const Event& event) {
  if (event.capture == nullptr) {
    if (stream.capture != nullptr && !event.recorded.empty()) {
      invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                 "a stream that is being captured cannot wait for work outside the capture");
    }
  } else if (event.capture->origin == nullptr) {
    fail(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture that has ended");
  } else if (stream.is_legacy) {
    invalidate(*event.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
               "the default stream cannot join a capture");
  } else if (stream.capture == nullptr) {
    stream.capture = event.capture;
  } else if (stream.capture != event.capture) {
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "the event belongs to another capture");
  }
  append(tail_of(driver, stream), event.recorded);
  stream.depth = std::max(stream.depth, event.depth);
}

Graph end_capture(Driver& driver, Stream& origin) {
  const std::shared_ptr<Capture> capture = origin.capture;
  require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
  if (capture->origin != &origin) {
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began in another stream");
  }
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != std::this_thread::get_id()) {
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
  }
  const Tasks joined = take_in_order(origin.captured_tail);
  for (const auto& [handle, stream] : driver.streams) {
    if (stream->capture != capture) continue;
    stream->capture = nullptr;
    stream->captured_tail.clear();
  }
  capture->origin = nullptr;
  std::erase(driver.captures, capture);
  require(!capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
          "an earlier error has invalidated the capture");
  require(joined.size() == capture->tasks, CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
          "work in another stream was not joined to the stream where the capture began");
  Graph graph{origin.device, {}, capture->has_collective};
  for (const auto& task : joined) graph.nodes.push_back(std::exchange(task->work, nullptr));
  return graph;
}

}  // namespace

Tasks take_in_order(const Tasks& tasks) {
  Tasks order;
  Tasks stack = {std::make_shared<Task>(Task{.after = tasks})};
  while (!stack.empty()) {
    Tasks& after = stack.back()->after;
    std::erase_if(after, [](const auto& task) { return task->is_taken; });
    if (after.empty()) {
      stack.back()->is_taken = true;
      order.push_back(std::move(stack.back()));
      stack.pop_back();
    } else {
      stack.push_back(*std::ranges::max_element(after, {}, [](const auto& task) { return task->number; }));
    }
  }
  order.pop_back();
  return order;
}

Stream& Driver::stream(CUstream handle) {
  Device& device = current();
  if (handle != nullptr) return *streams.at(handle);
  if (device.legacy_stream == nullptr) {
    device.legacy_stream = streams.add<Stream*>(std::make_shared<Stream>(Stream{device.ordinal, true, true}));
  }
  return *device.legacy_stream;
}

void Driver::submit(Stream& stream, Work work) {
  Tasks& tail = tail_of(*this, stream);
  tail = {std::make_shared<Task>(Task{next_task++, stream.device, std::move(work), tail})};
  if (stream.capture != nullptr) {
    ++stream.capture->tasks;
  } else if (++stream.pending == kMostPendingTasks) {
    stream.pending = 0;
    run(tail);
  }
}

void Driver::run(const Tasks& tasks) {
  const Device* faulted = nullptr;
  for (const auto& task : take_in_order(tasks)) {
    const Work work = std::exchange(task->work, nullptr);
    Device& device = devices[task->device];
    try {
      if (!device.fault) work();
    } catch (const Error& error) {
      device.fault = error;
    }
    if (device.fault) faulted = &device;
  }
  if (faulted != nullptr) throw_fault(*faulted);
}

void Driver::synchronize(Stream& stream) {
  run(awaited_tail(*this, stream));
  host_depth = std::max(host_depth, stream.depth);
  throw_fault(devices[stream.device]);
}

void Driver::synchronize(Device& device) {
  Tasks tails;
  for (const auto& [handle, stream] : streams) {
    if (stream->device == device.ordinal) append(tails, awaited_tail(*this, *stream));
  }
  run(tails);
}

void Driver::finish(int device) {
  Tasks tails;
  for (const auto& [handle, stream] : streams) {
    if (device == kHost || stream->device == device) append(tails, stream->tail);
  }
  run(tails);
}

void Driver::forbid_during_capture() {
  for (const auto& capture : captures) {
    if (capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL || capture->thread == std::this_thread::get_id()) {
      invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the call is not allowed during a capture");
    }
  }
}

void Driver::forbid_during_capture_or_collective() {
  forbid_during_capture();
  require(waiting_ranks == 0, CUDA_ERROR_ILLEGAL_STATE,
          "the call may wait for a collective that waits for its other ranks, which would be a deadlock");
}

}  // namespace sluice::emulator

using namespace sluice::emulator;

CUresult cuStreamCreate(CUstream* stream, unsigned int flags) {
  return driver_call(__func__, [&](Driver& driver) {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "the flags are {:#x}", flags);
    output(stream) = driver.streams.add<CUstream>(
        std::make_shared<Stream>(Stream{driver.current().ordinal, flags == CU_STREAM_DEFAULT}));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return driver_call(__func__, [&](Driver& driver) {
    const std::shared_ptr<Stream> stream = driver.streams.at(handle);
    require(stream->capture == nullptr, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the stream is being captured");
    driver.streams.remove(handle);
    driver.run(stream->tail);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return driver_call(__func__, [&](Driver& driver) { driver.synchronize(driver.stream(stream)); });
}

CUresult cuStreamQuery(CUstream stream) {
  return driver_call(__func__,
                     [&](Driver& driver) { query(driver, awaited_tail(driver, driver.stream(stream))); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned int flags) {
  return driver_call(__func__, [&](Driver& driver) {
    require(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "the flags {:#x} are not emulated", flags);
    wait_for_event(driver, driver.stream(stream), *driver.events.at(event));
  });
}

CUresult cuEventCreate(CUevent* event, unsigned int flags) {
  return driver_call(__func__, [&](Driver& driver) {
    require(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), CUDA_ERROR_NOT_SUPPORTED,
            "the flags {:#x} are not emulated", flags);
    output(event) = driver.events.add<CUevent>(
        std::make_shared<Event>(Event{driver.current().ordinal, (flags & CU_EVENT_DISABLE_TIMING) == 0}));
  });
}

CUresult cuEventDestroy(CUevent event) {
  return driver_call(__func__, [&](Driver& driver) { driver.events.remove(event); });
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  return driver_call(__func__, [&](Driver& driver) {
    Event& event = *driver.events.at(event_handle);
    Stream& stream = driver.stream(stream_handle);
    require(event.device == stream.device, CUDA_ERROR_INVALID_HANDLE,
            "the event is of device {}, and the stream of device {}", event.device, stream.device);
    if (stream.capture == nullptr) {
      event.milliseconds = std::make_shared<double>();
      driver.submit(stream, [time = event.milliseconds] {
        *time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch())
                    .count();
      });
    }
    event.recorded = tail_of(driver, stream);
    event.capture = stream.capture;
    event.depth = stream.depth;
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return driver_call(__func__, [&](Driver& driver) {
    const Event& event = *driver.events.at(handle);
    driver.run(awaited_tasks(driver, event));
    driver.host_depth = std::max(driver.host_depth, event.depth);
    throw_fault(driver.devices[event.device]);
  });
}

CUresult cuEventQuery(CUevent handle) {
  return driver_call(__func__, [&](Driver& driver) {
    const Event& event = *driver.events.at(handle);
    throw_fault(driver.devices[event.device]);
    query(driver, awaited_tasks(driver, event));
  });
}

// The time that the emulation took.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start_handle, CUevent end_handle) {
  return driver_call(__func__, [&](Driver& driver) {
    const auto time_of = [&](CUevent handle) {
      const Event& event = *driver.events.at(handle);
      require(event.is_timed && event.milliseconds != nullptr, CUDA_ERROR_INVALID_HANDLE,
              "an event has no timing, or was not recorded");
      require(is_done(awaited_tasks(driver, event)), CUDA_ERROR_NOT_READY, "an event has not happened");
      return *event.milliseconds;
    };
    output(milliseconds) = static_cast<float>(time_of(end_handle) - time_of(start_handle));
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return driver_call(__func__, [&](Driver& driver) {
    Stream& stream = driver.stream(handle);
    require(!stream.is_legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the default stream cannot be captured");
    require(stream.capture == nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is being captured already");
    stream.capture = std::make_shared<Capture>(Capture{&stream, mode, std::this_thread::get_id()});
    driver.captures.push_back(stream.capture);
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return driver_call(__func__, [&](Driver& driver) {
    output(graph) = nullptr;
    *graph = driver.graphs.add<CUgraph>(std::make_shared<Graph>(end_capture(driver, driver.stream(stream))));
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return driver_call(__func__, [&](Driver& driver) {
    driver.current();
    require(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "the flags {:#x} are not emulated", flags);
    output(executable) = driver.executable_graphs.add<CUgraphExec>(
        std::make_shared<ExecutableGraph>(ExecutableGraph{*driver.graphs.at(graph)}));
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return driver_call(__func__, [&](Driver& driver) {
    Stream& stream = driver.stream(handle);
    if (stream.capture != nullptr) {
      invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 "a graph's launch cannot be captured");
    }
    const std::shared_ptr<ExecutableGraph> graph = driver.executable_graphs.at(executable);
    driver.submit(stream, [graph] {
      for (const Work& node : graph->nodes) node();
    });
    stream.depth = std::max(stream.depth, driver.host_depth) + graph->nodes.size();
    // NCCL's guide warns that such a launch may block.
    if (graph->has_collective) driver.run(stream.tail);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return driver_call(__func__, [&](Driver& driver) { driver.graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return driver_call(__func__, [&](Driver& driver) { driver.executable_graphs.remove(executable); });
}
