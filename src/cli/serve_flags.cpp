#include "cli/serve_flags.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "api/field.h"
#include "chat/dialects/dialect_file.h"
#include "chat/parse.h"
#include "cli/help.h"
#include "cli/values.h"

namespace sluice::cli {
namespace {

struct Variable {
  std::string_view name;
  std::string_view flag;  // empty: refused
  std::string_view unit;
};

// Every other VLLM_ variable is noted.
const std::vector<Variable> kVariables = {
    {"VLLM_API_KEY", "--api-key"},
    {"VLLM_SERVER_DEV_MODE", "--enable-control-routes"},
    {"VLLM_LOGGING_LEVEL", "--log-level"},
    {"VLLM_LOG_STATS_INTERVAL", "--log-stats-interval"},
    {"VLLM_CPU_KVCACHE_SPACE", "--kv-cache-memory-bytes", "G"},
    {"VLLM_CPU_OMP_THREADS_BIND", "--cpu-bind"},
    {"VLLM_HTTP_MAX_REQUEST_BODY_SIZE", "--max-body-bytes"},
    {"VLLM_SKIP_MODEL_NAME_VALIDATION", "--any-model-name"},
    {"VLLM_ALLOW_LONG_MAX_MODEL_LEN", "--allow-long-max-model-len"},
    {"VLLM_MAX_AUDIO_DECODE_DURATION_S", "--max-audio-seconds"},
    {"VLLM_NIXL_SIDE_CHANNEL_HOST", "--kv-side-channel-host"},
    {"VLLM_NIXL_SIDE_CHANNEL_PORT", "--kv-side-channel-port"},
    {"VLLM_USE_MODELSCOPE"},
    {"VLLM_MODEL_REDIRECT_PATH"},
    {"VLLM_PLUGINS"},
    {"VLLM_ALLOW_RUNTIME_LORA_UPDATING", "--enable-lora-routes"},
    {"VLLM_LORA_RESOLVER_CACHE_DIR"},
    {"VLLM_LORA_RESOLVER_HF_REPO_LIST"},
    {"VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS"},
    {"VLLM_SYSTEM_START_DATE"},
};

void read_variables(Resolved& resolved) {
  std::vector<std::string_view> noted;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    const std::string value(text.substr(std::min(text.size(), name.size() + 1)));
    if (!name.starts_with("VLLM_") || value.empty()) continue;
    const auto variable = std::ranges::find(kVariables, name, &Variable::name);
    const bool off = value == "0" || lower_case(value) == "false";
    if (variable == kVariables.end() ||
        (off && name != "VLLM_API_KEY" && name != "VLLM_CPU_OMP_THREADS_BIND")) {
      noted.push_back(name);
    } else if (variable->flag.empty()) {
      throw UsageError(
          fmt::format("the variable {} is not supported, and would change what is served. Unset it.", name));
    } else {
      try {
        resolved.settings.set(variable->flag, value + std::string(variable->unit));
      } catch (const UsageError& error) {
        throw UsageError(fmt::format("the variable {}: {}", name, error.what()));
      }
    }
  }
  if (!noted.empty()) resolved.notes.push_back(fmt::format("{}: no effect.", fmt::join(noted, ", ")));
}

void check_parser(const Settings& settings, std::string_view flag,
                  const std::vector<std::string_view>& known) {
  const std::string name = settings.text(flag);
  if (name.empty() || std::ranges::find(known, name) != known.end()) return;
  const std::string_view near = nearest(name, known);
  throw UsageError(fmt::format("{} {} is not supported. Leave the flag out to have the dialect detected.\n{}",
                               flag, api::excerpt(name),
                               near.empty() ? fmt::format("Supported: {}.", fmt::join(known, ", "))
                                            : fmt::format("Did you mean {}?", near)));
}

// vLLM's older flag for --runner and --convert.
void translate_task(Settings& settings) {
  const std::string task = lower_case(settings.text("--task"));
  const auto imply = [&](std::string_view flag, const std::string& value) {
    if (!settings.given(flag)) settings.set(flag, value);
  };
  if (task == "generate") imply("--runner", task);
  if (task == "embed" || task == "embedding" || task == "reward") imply("--convert", "embed");
  if (task == "classify" || task == "score") imply("--runner", "pooling");
}

// vLLM keeps the reasoning parser in --structured-outputs-config too.
void translate_structured_outputs(Settings& settings) {
  const json::value value = settings.value("--structured-outputs-config");
  const api::Field config(value, "--structured-outputs-config");
  for (const auto& [key, flag] : {std::pair{"reasoning_parser", "--reasoning-parser"},
                                  std::pair{"reasoning_parser_plugin", "--reasoning-parser-plugin"}}) {
    if (!config[key].text().empty() && !settings.given(flag))
      settings.set(flag, std::string(config[key].text()));
  }
}

// For values that stand for the nearest thing that sluice has.
void note_substitutes(Resolved& resolved) {
  const auto note = [&](std::string_view flag, std::string_view exact, std::string_view instead) {
    const std::string value = resolved.settings.text(flag);
    if (std::ranges::count(words(exact), lower_case(value)) == 0)
      resolved.notes.push_back(fmt::format("{} {}: {}", flag, value, instead));
  };
  note("--kv-cache-dtype", "auto bfloat16 float16 fp8 fp8_e4m3",
       resolved.settings.text("--kv-cache-dtype") == "int8_per_token_head"
           ? "the cache stores fp8 (E4M3) instead on a GPU or an Arm CPU, and in latent or sparse attention."
           : "the cache stores fp8 (E4M3) instead, the nearest type that sluice has.");
  note("--load-format", "auto dummy gguf hf none safetensors",
       "the checkpoint's safetensors or GGUF files are read instead, under transformers' names.");
  note("--tokenizer-mode", "auto hf deepseek_v32 deepseek_v4 qwen4",
       "the checkpoint's own tokenizer and chat template are used instead.");
}

void check(const Settings& settings, Serves serves) {
  const bool has_several = settings.given("--models");
  if (has_several && serves == Serves::kOne)
    throw UsageError("only `sluice serve` takes --models; name one model");
  if (!has_several && settings.given("--models-memory-bytes"))
    throw UsageError("--models-memory-bytes needs --models");
  if (settings.text("--model").empty() && !has_several)
    throw UsageError("no model was given: name a hub id, a folder or a GGUF file");
  if (settings.size("--max-model-len") == 0)
    throw UsageError("--max-model-len must be auto or at least 1, but is 0");
  bool has_plugin = false;
  for (const std::string_view flag : {"--tool-parser-plugin", "--reasoning-parser-plugin"}) {
    const std::string file = settings.text(flag);
    if (file.ends_with(".py")) throw UsageError(fmt::format("{} {}: {}", flag, file, chat::kNoPythonPlugins));
    has_plugin = has_plugin || !file.empty();
  }
  // A plug-in's names are checked with the rest of EngineArgs.
  if (!has_plugin) {
    check_parser(settings, "--tool-call-parser", chat::tool_call_parser_names());
    check_parser(settings, "--reasoning-parser", chat::reasoning_parser_names());
  }
  if (!settings.list("--lora-modules").empty() && !settings.on("--enable-lora"))
    throw UsageError("--lora-modules cannot be used with --no-enable-lora");
  const bool wants_tls = !settings.text("--ssl-keyfile").empty() || settings.integer("--ssl-cert-reqs") > 0;
  if (wants_tls && settings.text("--ssl-certfile").empty()) {
    throw UsageError("--ssl-keyfile and --ssl-cert-reqs need --ssl-certfile");
  }
}

}  // namespace

Resolved resolve_serve_settings(const Command& command, const Settings& command_line, Serves serves) {
  Resolved resolved{Settings(command)};
  read_variables(resolved);
  if (command_line.given("--config")) read_config_file(command_line.text("--config"), resolved.settings);
  resolved.settings.overlay(command_line);
  translate_task(resolved.settings);
  // As with the flags that are refused, `none` turns the feature off.
  for (const std::string_view flag : {"--tool-parser-plugin", "--reasoning-parser-plugin"}) {
    if (lower_case(resolved.settings.text(flag)) == "none") resolved.settings.set(flag, std::string());
  }
  translate_structured_outputs(resolved.settings);
  for (std::string& note : resolved.settings.notes()) resolved.notes.push_back(std::move(note));
  if (resolved.settings.text("--tool-server") == "demo")
    resolved.notes.emplace_back(
        "--tool-server demo: no effect. sluice runs no code itself; name MCP servers.");
  if (!resolved.settings.list("--lora-modules").empty() && !resolved.settings.given("--enable-lora"))
    resolved.settings.set("--enable-lora", std::span<const std::string>());
  note_substitutes(resolved);
  check(resolved.settings, serves);
  return resolved;
}

std::string flags_page(const Command& command) {
  std::string page = R"(# Flags

`sluice serve` takes the command lines, config files and variables of `vllm serve`. Each flag is of one of three
kinds: it works; it cannot change results here, and start-up notes it; or it would change results or security,
and start-up stops and says what to do. `--dry-run` shows what a command resolves to.

- Dashes and underscores are alike, and `--flag=value` is `--flag value`. Every switch has a `--no-` form.
- A flag may be cut to a prefix that no other flag has: `--tensor-parallel 2`.
- `--config` is read as PyYAML reads it, so `off` is false and `32_768` a number. `1e6` is a number too.
- In a SIZE, `1k` is 1,000 and `1K` is 1,024, and likewise `m`, `g` and `t`.
- One key of a JSON flag can be set alone: `--speculative-config.method ngram`.
- A list takes every argument up to the next flag, so give MODEL first.
- The command line wins over `--config`, and that over variables.
- The exit status is 2 for a fault in the flags, 3 when the hub refuses the model, and 1 for any other fault.

This page is the output of `sluice serve --help=all`.
)";
  page += help_markdown(command) + "\n## Variables\n\n| Variable | Effect |\n| --- | --- |\n";
  for (const Variable& variable : kVariables) {
    page += fmt::format("| `{}` | {} |\n", variable.name,
                        variable.flag.empty() ? "Refused, unless it is 0."
                                              : fmt::format("Sets `{}`{}.", variable.flag,
                                                            variable.unit.empty() ? "" : ", in GiB"));
  }
  return page + "| any other `VLLM_` variable | Noted. |\n";
}

}  // namespace sluice::cli
