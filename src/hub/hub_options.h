// How to reach the hub, and where its files are kept.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "hub/progress.h"

namespace sluice::hub {

// Weights that are about to be downloaded.
struct PendingDownload {
  // A stand-in for the model's folder or GGUF file, which lasts for the call. It has the configs, and for
  // each missing file one with the same header and length, and zeros for the rest.
  std::filesystem::path preview;
  uint64_t bytes = 0;
  std::string no_headers_cause;  // if the hub would not send the headers; `preview` then has no weights
};

struct HubOptions {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;  // vLLM's --download-dir
  std::string token;            // vLLM's --hf-token
  bool offline = false;
  bool symlinks = true;                 // false puts the files themselves in a snapshot
  int timeout_seconds = 30;             // the read timeout for downloads
  int metadata_timeout_seconds = 30;    // the read timeout for listings and HEAD requests
  std::string revision = "main";        // a branch, tag or commit
  bool weights = true;                  // false fetches only the configs and the tokenizer
  ProgressHandler on_progress;          // may be empty
  PauseHandler pause = announce_pause;  // like on_progress, it is called from several threads at once
  int parallel_downloads = 8;           // as huggingface_hub's
  // Unless it is empty, it is asked before any weights are downloaded. If it throws or refuses, they are not.
  std::function<bool(const PendingDownload&)> approve;

  // Reads the variables and the token file that huggingface_hub reads, and prints progress.
  static HubOptions from_environment();
};

}  // namespace sluice::hub
