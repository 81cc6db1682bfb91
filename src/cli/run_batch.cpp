// `sluice run-batch`: OpenAI's batch format, with no server.
#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <thread>

#include "api/field.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "cli/batch_request.h"
#include "cli/commands.h"
#include "cli/server_options.h"
#include "cli/startup.h"
#include "cli/values.h"
#include "llm/replay/recording.h"
#include "server/models.h"
#include "sluice/error.h"

namespace sluice::cli {
namespace {

constexpr int kJournalVersion = 1;
constexpr int kMaxAtOnce = 256;

struct Line {
  int number = 0;
  std::string_view text;
  std::string id;      // the same whenever this line is run with these settings
  std::string result;  // a line of the output; empty until it has run
  bool failed = false;
};

void run_line(BatchRunner& runner, Line& line) {
  json::object result{{"id", line.id}, {"custom_id", nullptr}, {"response", nullptr}, {"error", nullptr}};
  try {
    const json::value value = api::parse_object(line.text, "the request");
    const api::Field request(value);
    result["custom_id"] = request["custom_id"].required().value();
    if (request["method"] && lower_case(request["method"].text()) != "post") request["method"].refuse("POST");
    const std::string_view url = BatchRunner::read_url(request["url"]);
    for (const char* key : {"stream", "background"}) {
      if (request["body"][key].boolean().value_or(false)) request["body"][key].refuse("false in a batch");
    }
    if (!request["body"].required().is_object()) request["body"].refuse("an object");
    const BatchResponse response = runner.run(url, api::Field(request["body"].value()));
    const json::value body = api::parse_json(response.body, "the reply");
    result["response"] = {{"status_code", response.status}, {"request_id", line.id}, {"body", body}};
    if (response.status != 200) result["error"] = body.at("error");
  } catch (const std::exception& error) {
    result["error"] = {{"code", "invalid_request"},
                       {"message", fmt::format("line {}: {}", line.number, error.what())}};
  }
  line.failed = !result["error"].is_null();
  line.result = api::to_json(std::move(result));
}

// Holds each success as it comes, so that a run which was stopped can go on.
class Journal {
 public:
  Journal(const std::filesystem::path& file, std::vector<Line>& lines) : total_(lines.size()) {
    const std::string earlier = checkpoint::read_text(file).value_or("");
    std::map<std::string, std::string_view, std::less<>> results;
    for (const llm::NumberedLine& entry : llm::split_lines(earlier)) {
      try {
        results.emplace(api::Field(api::parse_json(entry.text, ""))["id"].text(), entry.text);
      } catch (const RequestError&) {
        log::warning(
            fmt::format("line {} of {} was cut off, so its request runs again", entry.number, file.string()));
      }
    }
    for (Line& line : lines) {
      if (const auto found = results.find(line.id); found != results.end()) line.result = found->second;
      done_ += line.result.empty() ? 0 : 1;
    }
    if (done_ > 0) log::info(fmt::format("resuming: {} of {} requests are done", done_, total_));
    stream_.open(file, std::ios::app);
    stream_ << '\n' << std::flush;
    if (!stream_)
      throw std::runtime_error(fmt::format("cannot write {}: {}", file.string(), std::strerror(errno)));
  }

  void add(const Line& line) {
    const std::lock_guard lock(mutex_);
    if (!line.failed) stream_ << line.result << '\n' << std::flush;
    const auto now = std::chrono::steady_clock::now();
    if (++done_ < total_ && now - reported_ < std::chrono::seconds(2)) return;
    reported_ = now;
    log::info(fmt::format("{} of {} requests are done", done_, total_));
  }

 private:
  std::mutex mutex_;
  std::ofstream stream_;
  size_t total_;
  size_t done_ = 0;
  std::chrono::steady_clock::time_point reported_;
};

// A pipe has no place for a journal, so each result is written once those before it have been.
class PipeWriter {
 public:
  PipeWriter(const std::filesystem::path& file, const std::vector<Line>& lines)
      : stream_(file, std::ios::app), lines_(lines), done_(lines.size()) {
    if (!stream_)
      throw std::runtime_error(fmt::format("cannot write {}: {}", file.string(), std::strerror(errno)));
  }

  void add(const Line& line) {
    const std::lock_guard lock(mutex_);
    done_[&line - lines_.data()] = true;
    for (; written_ < done_.size() && done_[written_]; ++written_) stream_ << lines_[written_].result << '\n';
    stream_.flush();
  }

  bool failed() const { return stream_.fail(); }

 private:
  std::mutex mutex_;
  std::ofstream stream_;
  const std::vector<Line>& lines_;
  std::vector<bool> done_;
  size_t written_ = 0;
};

// /dev/stdout may lead to a plain file, which is still no place to put a journal beside.
bool is_pipe(const std::filesystem::path& file) {
  const std::filesystem::path folder = file.parent_path();
  return folder == "/dev" || folder == "/dev/fd" || folder == "/proc/self/fd" ||
         std::filesystem::is_fifo(file);
}

template <typename Sink>
void run_lines(const Settings& settings, std::vector<Line>& lines, Sink& sink) {
  const server::Options options = app_options(settings);
  WorkerPool unused(0);  // only background responses need its threads
  server::Models models(options, unused, {{model_spec(settings)}});
  server::Serving& serving = models.front();  // which nothing unloads
  BatchRunner runner(serving);
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(std::min(
      {serving.async_llm().args().scheduler.max_num_seqs, kMaxAtOnce, static_cast<int>(lines.size())}));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (size_t at = next++; at < lines.size(); at = next++) {
        if (!lines[at].result.empty()) continue;
        run_line(runner, lines[at]);
        sink.add(lines[at]);
      }
    });
  }
}

void run_to_pipe(const Settings& settings, std::vector<Line>& lines, const std::filesystem::path& output) {
  PipeWriter writer(output, lines);
  run_lines(settings, lines, writer);
  if (writer.failed()) throw std::runtime_error("cannot write " + output.string());
}

void run_to_file(const Settings& settings, std::vector<Line>& lines, const std::filesystem::path& output) {
  const std::filesystem::path partial = output.string() + ".partial";
  Journal journal(partial, lines);
  run_lines(settings, lines, journal);

  std::ofstream stream(output);
  for (const Line& line : lines) stream << line.result << '\n';
  stream.close();
  if (!stream)
    throw std::runtime_error(
        fmt::format("cannot write {}; the results so far are in {}", output.string(), partial.string()));
  std::filesystem::remove(partial);
}

int run_batch(const Command& command, const Settings& command_line) {
  Resolved resolved = resolve_serve_settings(command, command_line);
  Settings& settings = resolved.settings;
  const auto path_of = [&](std::string_view flag, const char* standard) {
    return settings.text(flag) == "-" ? standard : settings.text(flag);
  };
  const std::filesystem::path input = path_of("--input-file", "/dev/stdin");
  const std::filesystem::path output = path_of("--output-file", "/dev/stdout");
  if (input.empty() || output.empty()) throw UsageError("--input-file and --output-file are required");
  const std::optional<std::string> text = checkpoint::read_text(input, true);
  if (!text) throw UsageError(fmt::format("--input-file names {}, which does not exist", input.string()));
  std::error_code ignored;
  if (std::filesystem::is_regular_file(input) && std::filesystem::equivalent(input, output, ignored))
    throw UsageError("--output-file must not be the input file");
  log_settings(resolved);
  // Only this command's threads can fill the queue, and they have no one to retry for them.
  settings.set("--max-num-queued-reqs", std::to_string(INT_MAX));

  std::vector<Line> lines;
  for (const auto& [number, content] : llm::split_lines(*text)) lines.push_back({number, content});
  if (lines.empty()) throw std::runtime_error(input.string() + " holds no requests");
  // The ids are a stored format, so the settings must go on hashing as they do.
  const std::string setup = api::to_json(settings.to_json(true));
  for (Line& line : lines) {
    const size_t hash = std::hash<std::string>()(fmt::format("{} {} {}", kJournalVersion, setup, line.text));
    line.id = fmt::format("batch_req_{:016x}_{}", hash, line.number);
  }
  (is_pipe(output) ? run_to_pipe : run_to_file)(settings, lines, output);
  log::info(fmt::format("wrote {} results, of which {} are errors", lines.size(),
                        std::ranges::count_if(lines, &Line::failed)));
  return 0;
}

}  // namespace

Subcommand run_batch_command() {
  std::vector<FlagSection> sections = serve_sections();
  sections.insert(sections.begin(),
                  {"Batch",
                   {{"--input-file -i", FlagType::kText, "",
                     "JSON Lines, each with `custom_id`, `url` and `body`; - for standard input."},
                    {"--output-file -o", FlagType::kText, "",
                     "The results, in the same order; - for standard output. A stopped run resumes from "
                     "FILE.partial."}}});
  return {{"run-batch", "Runs a file of requests in OpenAI's batch format.", "--model", std::move(sections)},
          run_batch};
}

}  // namespace sluice::cli
