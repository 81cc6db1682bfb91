// Asks a chat model a question, and prints its answer.
#include <sluice/llm.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "Usage: generate MODEL [QUESTION]\n";
    return 2;
  }
  try {
    sluice::LLM llm({.model = {.model = argv[1]}});
    const sluice::Message question{.content = argc > 2 ? argv[2] : "What is the capital of France?"};
    const sluice::CompletionOutput answer =
        llm.chat({.messages = {question}}, {.temperature = 0, .max_tokens = 256});
    std::cout << answer.text << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
