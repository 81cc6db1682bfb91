#include "api/infill.h"

#include <utility>

#include "api/parameters.h"

namespace sluice::api {
namespace {

class InfillWriter final : public Writer {
 public:
  InfillWriter(const Field& body, const Context& context)
      : Writer(body["stream"].boolean().value_or(false)), model_(context.model) {}

  std::string whole() const override {
    return to_json(last_part(choices().front().joined(Block::Kind::kText)));
  }

 private:
  void on_delta(const Choice& /*choice*/, std::string_view text) override {
    send(json::object{{"index", 0}, {"content", text}, {"stop", false}});
  }

  void on_end() override { send(failure() ? error_body(Protocol::kOpenAi, *failure()) : last_part("")); }

  json::object last_part(std::string_view content) const {
    const Choice& choice = choices().front();
    const auto* word = std::get_if<std::string>(&choice.finished->stop_reason);
    const bool is_cut = choice.finished->reason == FinishReason::kLength;
    return {{"index", 0},
            {"content", content},
            {"stop", true},
            {"model", model_},
            {"stop_type", is_cut            ? "limit"
                          : word != nullptr ? "word"
                                            : "eos"},
            {"stopping_word", word != nullptr ? *word : ""},
            {"truncated", false},
            {"tokens_evaluated", usage().prompt},
            {"tokens_cached", usage().cached},
            {"tokens_predicted", usage().output},
            {"timings", timings(choice.metrics.value_or(RequestMetrics()))}};
  }

  json::object timings(const RequestMetrics& metrics) const {
    json::object members{{"cache_n", usage().cached}};
    const auto add = [&](const std::string& stage, int64_t tokens, double seconds) {
      members[stage + "_n"] = tokens;
      members[stage + "_ms"] = seconds * 1000;
      members[stage + "_per_second"] = seconds > 0 ? static_cast<double>(tokens) / seconds : 0.0;
    };
    add("prompt", usage().prompt - usage().cached, metrics.prefill_time);
    add("predicted", usage().output, metrics.decode_time);
    return members;
  }

  std::string model_;
};

}  // namespace

Call read_infill(const Field& body, const Context& context) {
  refuse_unsupported(body, {"chat_template"});
  Call call{read_parameters(body), std::make_unique<InfillWriter>(body, context)};
  // `prompt` is the start of the line with the cursor.
  TextInput input{.text = std::string(body["input_prefix"].required().text()).append(body["prompt"].text()),
                  .suffix = std::string(body["input_suffix"].required().text())};
  for (const Field& file : body["input_extra"].items()) {
    const Field name = file["filename"];
    input.other_files.push_back(
        {std::string(name ? name.text() : "tmp"), std::string(file["text"].required().text())});
  }
  call.request.inputs.emplace_back(std::move(input));

  SamplingParams& sampling = call.request.sampling;
  if (const auto limit = body["n_predict"].or_else(body["max_tokens"]).integer(-1); limit >= 0)
    sampling.max_tokens = limit;
  if (const auto penalty = body["repeat_penalty"].number(0.001, 1000)) sampling.repetition_penalty = penalty;
  if (sampling.seed == UINT64_MAX) sampling.seed.reset();  // -1, which asks llama.cpp for a random one
  return call;
}

}  // namespace sluice::api
