// sluice._core: the private extension module under the Python package. _core.pyi gives its types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "cli/python/model.h"

namespace nb = nanobind;

namespace sluice::python {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// The engine's threads may drop the last reference, so it must not be one that Python counts.
struct SharedReadyList {
  std::shared_ptr<ReadyList> list = std::make_shared<ReadyList>();
};

// A token, a log line or a message may hold part of a character.
nb::str to_text(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

// For each position, the chosen token and then the likeliest ones.
nb::list to_python(const std::vector<ScoredPosition>& positions) {
  nb::list all;
  for (const ScoredPosition& position : positions) {
    nb::list scores;
    const auto append = [&](const TokenScore& score) {
      scores.append(nb::make_tuple(score.token, score.logprob, score.rank, to_text(score.bytes)));
    };
    append(position.chosen);
    for (const TokenScore& score : position.top) append(score);
    all.append(scores);
  }
  return all;
}

struct EventToTuple {
  nb::tuple operator()(const ReasoningDelta& delta) const { return nb::make_tuple("reasoning", delta.text); }
  nb::tuple operator()(const TextDelta& delta) const { return nb::make_tuple("text", delta.text); }
  nb::tuple operator()(const CallStart& start) const { return nb::make_tuple("call", start.id, start.name); }
  nb::tuple operator()(const CallArguments& delta) const { return nb::make_tuple("arguments", delta.text); }
  nb::tuple operator()(const CallEnd& /*end*/) const { return nb::make_tuple("call_end"); }
  nb::tuple operator()(const Finished& finished) const {
    if (finished.grammar_failed) throw RequestError("", finished.error);
    if (finished.reason == FinishReason::kFailed) throw std::runtime_error(finished.error);
    // In vLLM's offline API, a reply that calls tools ends with "stop".
    constexpr std::array kReasons = {"stop", "stop", "length", "repetition", "abort"};
    return nb::make_tuple("finished", kReasons.at(static_cast<size_t>(finished.reason)),
                          finished.stop_reason);
  }
};

RequestStream& stream_of(Generation& generation) {
  if (!generation.stream) throw std::logic_error("the request is closed");
  return *generation.stream;
}

nb::list take_outputs(Generation& generation) {
  nb::list outputs;
  for (const RequestOutput& output : stream_of(generation).take()) {
    nb::list events;
    for (const Event& event : output.events) events.append(std::visit(EventToTuple(), event));
    nb::object prompt = nb::none();
    if (output.prompt)
      prompt = nb::make_tuple(output.prompt->cached_tokens, output.prompt->cache_creation_tokens,
                              to_python(output.prompt->scores));
    outputs.append(nb::make_tuple(output.choice, prompt, output.tokens, to_python(output.scores), events));
  }
  return outputs;
}

nb::tuple to_python(const RenderedPrompt& prompt) {
  return nb::make_tuple(to_text(prompt.transcript.text), prompt.tokens);
}

void bind_requests(nb::module_& module) {
  nb::class_<SharedReadyList>(module, "ReadyList")
      .def(nb::init<>())
      .def("fileno", [](const SharedReadyList& self) { return self.list->fileno(); })
      .def("take", [](const SharedReadyList& self) { return self.list->take(); });

  nb::class_<Generation>(module, "Generation")
      .def("take_prompt", [](Generation& self) { return to_python(stream_of(self).take_prompts().at(0)); })
      .def("take", take_outputs)
      .def("close", [](Generation& self) {
        self.stream.reset();
        self.llm.reset();
      });

  nb::class_<Pooling>(module, "Pooling")
      .def_ro("prompts", &Pooling::prompts)
      .def("take",
           [](Pooling& self) {
             if (!self.result->error.empty()) throw std::runtime_error(self.result->error);
             nb::list values;
             for (const std::vector<float>& row : self.result->output.values)
               values.append(nb::bytes(row.data(), row.size() * sizeof(float)));
             return nb::make_tuple(self.result->output.width, values);
           })
      .def("close", [](Pooling& self) {
        self.job.reset();
        self.llm.reset();
      });
}

void bind_tokenizer(nb::module_& module) {
  using text::Tokenizer;
  nb::class_<Tokenizer>(module, "Tokenizer")
      .def("encode", &Tokenizer::encode, WithoutGil())
      .def("decode", [](const Tokenizer& self, const std::vector<int32_t>& tokens,
                        bool skip_special_tokens) { return self.decode(tokens, skip_special_tokens); })
      .def("size", &Tokenizer::size)
      .def("piece", &Tokenizer::piece)
      .def("find", &Tokenizer::find)
      .def("is_special", &Tokenizer::is_special);
}

nb::dict sampling_defaults(const ModelInfo& info) {
  const SamplingParams& defaults = info.sampling_defaults;
  nb::dict values;
  values["temperature"] = defaults.temperature;
  values["top_k"] = defaults.top_k;
  values["top_p"] = defaults.top_p;
  values["min_p"] = defaults.min_p;
  values["presence_penalty"] = defaults.presence_penalty;
  values["frequency_penalty"] = defaults.frequency_penalty;
  values["repetition_penalty"] = defaults.repetition_penalty;
  values["max_tokens"] = defaults.max_tokens;
  return values;
}

void bind_model(nb::module_& module) {
  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("max_model_len", &ModelInfo::max_model_len)
      .def_ro("max_num_seqs", &ModelInfo::max_num_seqs)
      .def_ro("vocab_size", &ModelInfo::vocab_size)
      .def_ro("tasks", &ModelInfo::tasks)
      .def_ro("chat_template", &ModelInfo::chat_template)
      .def_ro("special_tokens", &ModelInfo::special_tokens)
      .def_ro("stop_token_ids", &ModelInfo::stop_token_ids)
      .def_prop_ro("sampling_defaults", sampling_defaults);

  nb::class_<Model>(module, "Model")
      .def(nb::init<const Keywords&>(), WithoutGil())
      .def("info", &Model::info)
      .def("tokenizer", &Model::tokenizer)
      .def("render_chat",
           [](const Model& self, const std::string& body) { return to_python(self.render_chat(body)); })
      .def(
          "generate",
          [](const Model& self, const std::string& body, const std::string& adapter, bool streamed,
             const SharedReadyList* ready, int64_t key) {
            return self.generate(body, adapter, streamed, {ready != nullptr ? ready->list : nullptr, key});
          },
          "body"_a, "adapter"_a, "streamed"_a, "ready"_a.none(), "key"_a, WithoutGil())
      .def(
          "pool",
          [](const Model& self, const std::string& task, const std::string& body,
             const SharedReadyList* ready,
             int64_t key) { return self.pool(task, body, {ready != nullptr ? ready->list : nullptr, key}); },
          "task"_a, "body"_a, "ready"_a.none(), "key"_a, WithoutGil())
      .def("load_adapter", &Model::load_adapter, WithoutGil())
      .def("reset_prefix_cache", &Model::reset_prefix_cache, WithoutGil())
      .def("scrape_metrics", &Model::scrape_metrics, WithoutGil())
      .def("pause", &Model::pause, WithoutGil())
      .def("unload", &Model::unload, WithoutGil())
      .def("load", &Model::load, WithoutGil())
      .def("is_loaded", &Model::is_loaded, WithoutGil());
}

nb::list flags() {
  nb::list all;
  for (const cli::Flag& flag : engine_flags()) {
    const char* type = flag.type == cli::FlagType::kSwitch    ? "switch"
                       : flag.type == cli::FlagType::kList    ? "list"
                       : flag.type == cli::FlagType::kInteger ? "integer"
                       : flag.type == cli::FlagType::kNumber  ? "number"
                                                              : "text";
    all.append(nb::make_tuple(flag.spellings, type, flag.help));
  }
  return all;
}

nb::list log_lines() {
  nb::list lines;
  for (const auto& [level, line] : take_log()) lines.append(nb::make_tuple(level, to_text(line)));
  return lines;
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ConfigError& error) {
    PyErr_SetObject(PyExc_ValueError, to_text(error.what()).ptr());
  } catch (const RequestError& error) {
    PyErr_SetObject(PyExc_ValueError, to_text(error.what()).ptr());
  }
}

}  // namespace
}  // namespace sluice::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature
  using namespace sluice::python;
  // A script may end with its model still loaded.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  capture_log();
  module.attr("__version__") = SLUICE_VERSION;
  module.def("flags", flags);
  module.def("take_log", log_lines);
  module.def("check_sampling", check_sampling);
  bind_requests(module);
  bind_tokenizer(module);
  bind_model(module);
}
