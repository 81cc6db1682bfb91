#include "server/serving.h"

#include <fmt/format.h>

#include <algorithm>

#include "server/tools/loop.h"

namespace sluice::server {
namespace {

// They only wait for tool servers. Further calls wait their turn.
constexpr int kToolThreads = 32;

}  // namespace

Serving::Serving(const Options& options, WorkerPool& pool, const LoadModel& load)
    : options_(options),
      pool_(pool),
      metrics_(options.model_names.front()),
      tracer_(options.traces.url.empty() ? nullptr : std::make_unique<Tracer>(options.traces)),
      tool_servers_(options.tools.addresses.empty() ? nullptr : std::make_unique<ToolServers>(options.tools)),
      llm_(load(metrics_)),
      tool_threads_(tool_servers_ ? kToolThreads : 0),
      responses_(options.store, pool) {}

std::vector<std::string> Serving::served_names() const {
  std::vector<std::string> names = options_.model_names;
  if (const llm::LoraRegistry* loras = async_llm().loras()) {
    for (llm::LoraAdapter& adapter : loras->list()) names.push_back(std::move(adapter.name));
  }
  return names;
}

SelectedModel Serving::select_model(const api::Field& body) const {
  const std::string_view model = body["model"].text();
  const std::vector<std::string> names = served_names();
  const auto named = std::ranges::find(names, model);
  if (!model.empty() && !options_.any_model_name && named == names.end()) {
    throw RequestError("model",
                       fmt::format("The model {} does not exist. This server has: {}", api::excerpt(model),
                                   fmt::join(names, ", ")),
                       ErrorKind::kNotFound);
  }
  SelectedModel selected{{.model = std::string(model.empty() ? names.front() : model.substr(0, 1024)),
                          .force_usage = options_.force_usage,
                          .tokens_as_ids = options_.tokens_as_ids,
                          .prompt_tokens_details = options_.prompt_tokens_details,
                          .takes_images = async_llm().inputs().images() != nullptr,
                          .chat_template = async_llm().inputs().chat().chat_template(),
                          .per_request_metrics = options_.per_request_metrics}};
  if (tool_servers_) selected.context.hosted_tools = tool_servers_->tools();
  if (named != names.end() && named - names.begin() >= std::ssize(options_.model_names))
    selected.adapter = model;
  return selected;
}

llm::RecordedRequest Serving::recorded(std::string_view route, const api::Field& body) const {
  return {std::string(route),
          async_llm().args().observability.record.empty() ? "" : api::to_json(body.value())};
}

std::unique_ptr<RequestStream> Serving::submit(const GenerateRequest& request, bool streamed, Origin origin) {
  llm::SubmitOptions options{streamed, std::move(origin.recorded)};
  if (tracer_ && is_sampled(origin.trace)) {
    options.on_finish = [this, trace = std::make_shared<const TraceContext>(std::move(origin.trace))](
                            const llm::FinishedRequestStats& stats) {
      tracer_->add({trace, stats, std::chrono::system_clock::now()});
    };
  }
  if (!offers_hosted_tools(request)) return async_llm().submit(request, std::move(options));
  auto start_turn = [this, options = std::move(options)](const GenerateRequest& turn) {
    return async_llm().submit(turn, options);
  };
  return start_tool_loop(request, std::move(start_turn), *tool_servers_, std::move(origin.tool_headers),
                         tool_threads_, async_llm().queue());
}

}  // namespace sluice::server
