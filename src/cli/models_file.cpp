#include "cli/models_file.h"

#include <fmt/core.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>

#include "cli/config_file.h"
#include "cli/engine_args.h"
#include "cli/server_options.h"
#include "cli/values.h"
#include "cli/yaml_values.h"
#include "llm/validation/engine_args.h"

namespace sluice::cli {
namespace {

// What a process has only once: these sections, less kModelFlags, and kServerFlags.
constexpr std::string_view kServerSections = "Network and access|Start-up and log|Several models";
constexpr std::string_view kModelFlags = "--enable-log-requests --enable-log-outputs --max-log-len";
constexpr std::string_view kServerFlags =
    "--threads --cpu-bind --numa-bind --numa-bind-nodes --numa-bind-cpus --sse-keep-alive-interval "
    "--enable-request-id-headers --response-store "
    "--response-store-max-age --response-store-max-bytes --tool-server --tool-server-headers "
    "--max-tool-calls "
    "--tool-timeout";

bool is_for_server(const Command& command, const Flag& flag) {
  if (std::ranges::count(words(kServerFlags), flag.name()) > 0) return true;
  if (std::ranges::count(words(kModelFlags), flag.name()) > 0) return false;
  return std::ranges::any_of(command.sections, [&](const FlagSection& section) {
    return std::ranges::count(words(kServerSections, '|'), section.title) > 0 &&
           std::ranges::count(section.flags, flag.name(), &Flag::name) > 0;
  });
}

bool read_pinned(const YAML::Node& node) {
  if (node.IsNull()) return false;
  if (!node.IsScalar()) throw UsageError("pinned must be true or false");
  const std::string& text = node.Scalar();
  return read_value({"pinned", FlagType::kSwitch}, {&text, 1}) == true;
}

class ModelsFile {
 public:
  ModelsFile(const Command& command, const Settings& command_line, const Resolved& server)
      : command_(command),
        command_line_(command_line),
        server_(server),
        path_(server.settings.text("--models")) {}

  std::vector<ModelEntry> read() {
    const YAML::Node root = load_yaml_map("--models", path_, "`name: {model: ..., flag: value}`");
    std::vector<ModelEntry> entries;
    if (root.IsMap()) {
      for (const auto& [key, value] : yaml_entries(root)) entries.push_back(read_entry(key, value));
    }
    if (entries.empty()) throw UsageError(fmt::format("--models names {}, which lists no model", path_));
    return entries;
  }

 private:
  template <typename Read>
  auto at_line_of(const YAML::Node& key, const Read& read) const {
    try {
      return read();
    } catch (const ConfigError& error) {
      throw fault_at(path_, key.Mark(), error.what());
    } catch (const RequestError& error) {
      throw fault_at(path_, key.Mark(), error.what());
    }
  }

  // Returns whether the model is pinned.
  bool read_flags(const YAML::Node& map, Settings& own) const {
    bool pinned = false;
    std::set<std::string> keys;
    for (const auto& entry : map) {
      if (!keys.insert(entry.first.Scalar()).second && lower_case(entry.first.Scalar()) == "model")
        throw fault_at(path_, entry.first.Mark(),
                       "a second `model` for one name; is a name missing above it?");
    }
    for (const auto& entry : yaml_entries(map)) {
      at_line_of(entry.first, [&] {
        const std::string spelling = flag_spelling(entry.first.Scalar());
        if (lower_case(spelling) == "--pinned") {
          pinned = read_pinned(entry.second);
        } else if (const Flag& flag = own.flag(spelling); is_for_server(command_, flag)) {
          throw UsageError(fmt::format(
              "{} is for the whole server; give it on the command line or in --config", flag.name()));
        } else {
          read_config_entry(spelling, entry.second, own);
        }
      });
    }
    return pinned;
  }

  ModelEntry read_entry(const YAML::Node& key, const YAML::Node& value) {
    const std::string& name = key.Scalar();
    if (name.empty()) throw fault_at(path_, key.Mark(), "a served name must be text, and not empty");
    Settings own(command_);
    bool pinned = false;
    if (value.IsMap()) {
      pinned = read_flags(value, own);
    } else if (value.IsScalar() && !is_flag(name)) {
      own.set("--model", value.Scalar());
    }
    return at_line_of(key, [&] {
      if (own.text("--model").empty()) {
        throw UsageError(is_flag(name) && !value.IsMap()
                             ? fmt::format("{} is a flag; indent it under a served name", api::excerpt(name))
                             : fmt::format("{} has no `model`; indent one under it", api::excerpt(name)));
      }
      std::vector<std::string> names = own.list("--served-model-name");
      std::erase(names, name);
      names.insert(names.begin(), name);
      own.set("--served-model-name", names);
      return ModelEntry{name, pinned, resolve(own)};
    });
  }

  // `name: org/model` is short for an entry with no flags, but `max-model-len: 4096` has lost its indent.
  bool is_flag(const std::string& name) const {
    std::string spelling = lower_case(flag_spelling(name));
    std::ranges::replace(spelling, '_', '-');
    return spelling == "--pinned" || find_flag(command_, spelling) != nullptr;
  }

  // A fault in the flags is found now, and not at the model's first request.
  Resolved resolve(const Settings& own) {
    Settings given = command_line_;
    given.overlay(own);
    Resolved resolved = resolve_serve_settings(command_, given, Serves::kOneOrSeveral);
    std::erase_if(resolved.notes,
                  [&](const std::string& note) { return std::ranges::count(server_.notes, note) > 0; });
    const EngineArgs args = engine_args(resolved.settings);
    llm::validate(args);
    std::vector<std::string> names = model_names(resolved.settings);
    for (const LoraModule& adapter : args.lora.lora_modules) names.push_back(adapter.name);
    for (const std::string& name : names) {
      if (!names_.insert(name).second)
        throw UsageError(fmt::format("the name {} is used twice", api::excerpt(name)));
    }
    return resolved;
  }

  const Command& command_;
  const Settings& command_line_;
  const Resolved& server_;
  std::string path_;
  std::set<std::string> names_;
};

}  // namespace

std::vector<ModelEntry> read_models_file(const Command& command, const Settings& command_line,
                                         const Resolved& server) {
  for (const char* flag : {"--model", "--served-model-name", "--lora-modules"}) {
    if (server.settings.given(flag))
      throw UsageError(fmt::format("{} cannot be used with --models; put it in that file", flag));
  }
  return ModelsFile(command, command_line, server).read();
}

}  // namespace sluice::cli
