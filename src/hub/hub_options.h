// How to reach the hub, and where its files are kept.
#pragma once

#include <filesystem>
#include <string>

#include "hub/progress.h"

namespace sluice::hub {

struct HubOptions {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;  // vLLM's --download-dir
  std::string token;            // vLLM's --hf-token
  bool offline = false;
  bool symlinks = true;               // false puts the files themselves in a snapshot
  int timeout_seconds = 30;           // the read timeout for downloads
  int metadata_timeout_seconds = 30;  // the read timeout for listings and HEAD requests
  std::string revision = "main";      // a branch, tag or commit
  bool weights = true;                // false fetches only the configs and the tokenizer
  ProgressHandler on_progress;        // may be empty
  PauseHandler pause = announce_pause;

  // Reads the variables and the token file that huggingface_hub reads, and prints progress.
  static HubOptions from_environment();
};

}  // namespace sluice::hub
