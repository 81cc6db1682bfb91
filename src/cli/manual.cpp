// `sluice man` and `sluice completion`, which are made from the commands' tables of flags.
#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "cli/commands.h"
#include "cli/help.h"

namespace sluice::cli {
namespace {

// As one line of text for troff.
std::string roff(std::string_view text) {
  std::string line = boost::replace_all_copy(std::string(text), "\\", "\\e");
  boost::replace_all(line, "-", "\\-");
  return "\\&" + line + "\n";
}

int print_man_page(const Command& /*command*/, const Settings& /*settings*/) {
  std::string page = fmt::format(".TH SLUICE 1 \"\" \"sluice {}\"\n", SLUICE_VERSION);
  page += ".SH NAME\nsluice \\- LLM inference and serving engine\n.SH SYNOPSIS\n.B sluice\nCOMMAND [FLAGS]\n";
  page +=
      ".SH DESCRIPTION\nsluice serves open models over the OpenAI and Anthropic APIs, with vLLM's command "
      "line.\n";
  for (const Subcommand& entry : subcommands()) {
    const Command& command = entry.command;
    const bool shares_flags = command.name != "serve" && loads_a_model(command);
    page += ".SH\n" + roff(fmt::format("sluice {} {}", command.name, arguments_usage(command))) +
            roff(command.summary);
    if (shares_flags) page += "It takes the flags of sluice serve too.\n";
    for (const FlagSection& section : working_sections(command, shares_flags)) {
      page += ".SS\n" + roff(section.title);
      for (const Flag& flag : section.flags) {
        page += ".TP\n.B " + roff(boost::replace_all_copy(usage(flag), ",", ", ")) + roff(description(flag));
        if (!flag.default_value.empty()) page += roff(fmt::format("Default: {}.", flag.default_value));
      }
    }
  }
  fmt::print("{}", boost::replace_all_copy(page, ",  ", ", "));
  return 0;
}

struct Completions {
  std::string_view command;             // its first word
  std::vector<std::string_view> words;  // its other words, and its flags
  std::vector<Flag> flags;
};

std::vector<Completions> all_completions() {
  std::vector<Completions> all;
  for (const Subcommand& entry : subcommands()) {
    const std::vector<std::string_view> name = words(entry.command.name);
    // The scripts tell commands apart by their first word.
    if (all.empty() || all.back().command != name.front()) all.push_back({name.front()});
    Completions& found = all.back();
    found.words.insert(found.words.end(), name.begin() + 1, name.end());
    for (const FlagSection& section : working_sections(entry.command)) {
      for (const Flag& flag : section.flags) {
        if (std::ranges::count(found.words, flag.name()) > 0) continue;
        found.words.push_back(flag.name());
        found.flags.push_back(flag);
      }
    }
  }
  return all;
}

bool has_choices(const Flag& flag) { return flag.type == FlagType::kText && !flag.values.empty(); }

// Sets `choices` from `command` and `previous`, in the syntax that bash and zsh share.
std::string choose_words() {
  std::vector<std::string_view> names;
  std::string cases;
  for (const Completions& entry : all_completions()) {
    names.push_back(entry.command);
    for (const Flag& flag : entry.flags) {
      if (has_choices(flag))
        cases += fmt::format("    '{} {}') choices='{}' ;;\n", entry.command, flag.name(), flag.values);
    }
    cases += fmt::format("    '{} '*) [[ $current == -* ]] && choices='{}' ;;\n", entry.command,
                         fmt::join(entry.words, " "));
  }
  return fmt::format("  case \"$command $previous\" in\n    ' '*) choices='{}' ;;\n{}  esac\n",
                     fmt::join(names, " "), cases);
}

std::string bash_script() {
  return R"(_sluice() {
  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} command= choices=
  ((COMP_CWORD > 1)) && command=${COMP_WORDS[1]}
)" + choose_words() +
         R"(  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$current")
}
complete -o default -F _sluice sluice
)";
}

std::string zsh_script() {
  return R"(#compdef sluice
_sluice() {
  local current=$words[CURRENT] previous=$words[CURRENT-1] command= choices=
  ((CURRENT > 2)) && command=$words[2]
)" + choose_words() +
         R"(  if [[ -n $choices ]]; then compadd -- ${=choices}; else _files; fi
}
if [[ $funcstack[1] == _sluice ]]; then _sluice; else compdef _sluice sluice; fi
)";
}

std::string fish_script() {
  std::string script;
  for (const Completions& entry : all_completions()) {
    script += fmt::format("complete -c sluice -f -n __fish_use_subcommand -a {}\n", entry.command);
    for (const Flag& flag : entry.flags) {
      const std::string help = boost::replace_all_copy(description(flag), "'", "\\'");
      script += fmt::format("complete -c sluice -n '__fish_seen_subcommand_from {}' -l {} -d '{}'{}\n",
                            entry.command, flag.name().substr(2), help,
                            has_choices(flag)                ? fmt::format(" -x -a '{}'", flag.values)
                            : flag.type == FlagType::kSwitch ? ""
                                                             : " -r");
    }
  }
  return script;
}

int print_completion(const Command& /*command*/, const Settings& settings) {
  const std::string shell = settings.text("--shell");
  fmt::print("{}", shell == "zsh" ? zsh_script() : shell == "fish" ? fish_script() : bash_script());
  return 0;
}

}  // namespace

Subcommand man_command() { return {{"man", "Prints the manual page, for `man -l -`."}, print_man_page}; }

Subcommand completion_command() {
  const FlagSection flags{
      "Flags", {{"--shell", FlagType::kText, "bash", "The shell to complete in.", "bash fish zsh"}}};
  return {{"completion", "Prints a script that completes commands and flags in a shell.", "--shell", {flags}},
          print_completion};
}

}  // namespace sluice::cli
