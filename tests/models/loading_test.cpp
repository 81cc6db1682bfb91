// Loading of unusual and invalid checkpoints. tests/e2e compares valid ones with transformers.
#include <gmock/gmock.h>

#include <map>
#include <random>

#include "checkpoint/gguf_tokenizer.h"
#include "models/lora.h"
#include "models/model.h"
#include "models/pooling.h"
#include "support/gguf_writer.h"
#include "support/temporary_folder.h"

namespace sluice::models {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

struct Stored {
  std::vector<int64_t> shape;
  std::string dtype = "F32";
  std::string bytes;  // zeros when empty
};

template <typename Number>
std::string raw_list(const std::vector<Number>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Number)};
}

std::vector<float> row_of(const Matrix& matrix, int row) {
  EncodedRow encoded;
  encoded.resize(matrix.encoding(), matrix.columns());
  matrix.read_row(row, encoded);
  std::vector<float> weights(matrix.columns());
  decode_row(matrix.encoding(), encoded, weights);
  return weights;
}

template <typename Kind>
const Kind& first_op(const Model& model) {
  for (const Node& node : model.graph.nodes()) {
    if (const auto* op = std::get_if<Kind>(&node.op)) return *op;
  }
  throw std::logic_error("no such op");
}

// A Llama of one layer, 32 wide.
class Loading : public testing::Test {
 protected:
  Loading() {
    for (const char* name :
         {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
      tensors["model.layers.0." + std::string(name) + "_proj.weight"] = {{32, 32}};
    }
    for (const char* name : {"layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"}) {
      tensors["model." + std::string(name) + ".weight"] = {{32}};
    }
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"] = {{8, 32}};
  }

  // A key in `more` overrides the default, since the last duplicate wins.
  static std::string config(const std::string& more = "") {
    return R"({"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
               "num_attention_heads": 2, "vocab_size": 8)" +
           (more.empty() ? "" : ", " + more) + "}";
  }

  void write_tensors(const std::string& file) {
    std::string header;
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      const size_t start = data.size();
      data += tensor.bytes.empty() ? std::string(4 * Tensor{.shape = tensor.shape}.elements(), '\0')
                                   : tensor.bytes;
      header += (header.empty() ? "{\"" : ",\"") + name + R"(":{"dtype":")" + tensor.dtype;
      header += R"(","shape":)" + shape_text(tensor.shape) + R"(,"data_offsets":)";
      header += shape_text({static_cast<int64_t>(start), static_cast<int64_t>(data.size())}) + "}";
    }
    header += "}";
    write_file(folder.path() / file, raw_bytes<uint64_t>(header.size()) + header + data);
  }

  Model load_with(const std::string& config_text, const LoadOptions& options = {}) {
    write_tensors("model.safetensors");
    write_file(folder.path() / "config.json", config_text);
    return load(folder.path(), options);
  }

  // Matches a one-line error that has the cause, the file or its folder, and a remedy.
  auto refuses(const std::string& cause) const {
    return ThrowsMessage<std::runtime_error>(
        AllOf(HasSubstr(cause), HasSubstr(folder.path()), HasSubstr("; "), Not(HasSubstr("\n"))));
  }

  void expect_refusal(const std::string& config_text, const std::string& cause) {
    EXPECT_THAT([&] { load_with(config_text); }, refuses(cause));
  }

  const std::string query = "model.layers.0.self_attn.q_proj";
  std::map<std::string, Stored> tensors;
  TemporaryFolder folder;
};

TEST_F(Loading, AcceptsConfigsWithBomCommentsAndNulls) {
  for (const std::string& text :
       {"\xEF\xBB\xBF\r\n" + config() + "\r\n\r\n", config(R"("model_type": "LLaMA")"),
        config(R"("hidden_size": 32.0, "head_dim": null, "rope_scaling": null,)"),
        config("// mine\n\"tie_word_embeddings\": 0")}) {
    const Model model = load_with(text);
    EXPECT_EQ(model.type, "llama");
    EXPECT_EQ(model.max_context, 2048);
    EXPECT_EQ(model.graph.nodes().back().width, 8);
  }
}

TEST_F(Loading, NamesTheSettingThatIsWrong) {
  const std::map<std::string, std::string> causes = {
      {R"("model_type": "bert")", R"(model_type is "bert", but must be one of )"},
      {R"("model_type": null)", "model_type is missing"},
      {R"("architectures": ["LlamaForSequenceClassification"])", "LlamaForSequenceClassification"},
      {R"("hidden_size": "32")", R"(hidden_size is "32", but must be a whole number)"},
      {R"("hidden_size": -1)", "hidden_size is -1"},
      {R"("num_hidden_layers": 1e12)", "num_hidden_layers is 1e+12"},
      {R"("num_attention_heads": 0)", "num_attention_heads is 0"},
      {R"("num_attention_heads": 64)", "num_attention_heads is 64"},
      {R"("num_key_value_heads": 3)", "a divisor of the 2 attention heads"},
      {R"("head_dim": 15)", "head_dim is 15, but must be even"},
      {R"("rms_norm_eps": -1e-5)", "rms_norm_eps is -1e-05"},
      {R"("hidden_act": "mish")", R"(hidden_act is "mish")"},
      {R"("tie_word_embeddings": "no")", "true or false"},
      {R"("rope_theta": 1)", "rope_theta is 1, but must be above 1"},
      {R"("rope_scaling": {"type": "novel"})", R"(rope_scaling.type is "novel")"},
      {R"("rope_scaling": {"rope_type": "linear"})", "rope_scaling.factor is missing"},
      {R"("rope_scaling": {"rope_type": "longrope", "short_factor": [1]})", "a list of 8 positive numbers"},
      {R"("model_type": "mistral", "layer_types": ["mamba"])", R"(layer_types is ["mamba"])"},
      {R"("text_config": {"model_type": "llama"})", "text_config.num_hidden_layers is missing"},
      {R"("quantization_config": {"quant_method": "bitsandbytes"})", R"(quant_method is "bitsandbytes")"},
      {R"("quantization_config": {"quant_method": "gptq", "bits": 3})", "bits is 3, but must be 4 or 8"},
      {R"("quantization_config": {"quant_method": "awq", "version": "gemv"})", R"(version is "gemv")"},
      {R"("quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}})",
       "transform_config"},
      {R"("quantization_config": {"quant_method": "gptq", "group_size": 0})", "group_size is 0"},
      {R"("quantization_config": {"quant_method": "awq", "group_size": -2})", "group_size is -2"},
      {R"("quantization_config": {"quant_method": "fp8", "config_groups": {"a\nb": 1}})",
       "config_groups.a b is 1"},
      {R"("rope_scaling": {"type": "linear", "factor": 1e-30})", "rope_scaling is {"},
      {R"("rope_parameters": {"type": "dynamic", "factor": 1e30})", "rope_parameters is {"},
      {"\n\n oops", "on line 4"},
  };
  for (const auto& [setting, cause] : causes) expect_refusal(config(setting), cause);
  expect_refusal("", "is not valid JSON");
  expect_refusal("[]", "must be a JSON object");
}

TEST_F(Loading, NamesTheTensorThatIsWrong) {
  expect_refusal(
      config(R"("vocab_size": 9)"),
      "model.embed_tokens.weight has the shape [8, 32], but the model's settings call for [9, 32]");
  expect_refusal(config(R"("num_hidden_layers": 2)"), "no tensor model.layers.1.input_layernorm.weight");
  expect_refusal(config(R"("model_type": "qwen2")"), "no tensor " + query + ".bias");
  tensors[query + ".weight"] = {{32, 32}, "F8_E4M3", std::string(1024, '\0')};
  expect_refusal(config(), "no tensor " + query + ".weight_scale");
  tensors[query + ".weight_scale"] = {{5, 1}};
  expect_refusal(config(), "one scale for each block of [32, 32]");
  tensors[query + ".weight_scale"] = {{32, 4}};
  expect_refusal(config(), query + ".weight_scale has a scale for every 8 columns");
  tensors[query + ".weight"] = {{32, 32}, "F8_E5M2", std::string(1024, '\0')};
  expect_refusal(config(), "is F8_E5M2");
  tensors["model.layers.0.input_layernorm.weight"] = {{32}, "I32"};
  expect_refusal(config(), "is needed (in " + (folder.path() / "model.safetensors").string() + "); ");
}

TEST_F(Loading, IgnoresDimensionsOfSizeOne) {
  tensors = {
      {"wte.weight", {{8, 4}}}, {"wpe.weight", {{1024, 4}}}, {"ln_f.weight", {{4}}}, {"ln_f.bias", {{4}}}};
  for (const std::string name : {"h.0.ln_1", "h.0.ln_2"})
    tensors[name + ".weight"] = tensors[name + ".bias"] = {{4}};
  for (const auto& [name, outputs] : std::map<std::string, int>{
           {"attn.c_attn", 12}, {"attn.c_proj", 4}, {"mlp.c_fc", 4}, {"mlp.c_proj", 4}}) {
    tensors["h.0." + name + ".weight"] = {{4, outputs, 1}};
    tensors["h.0." + name + ".bias"] = {{outputs}};
  }
  const Model model = load_with(
      R"({"model_type": "gpt2", "n_embd": 4, "n_inner": 4, "n_head": 1, "n_layer": 1, "vocab_size": 8})");
  EXPECT_EQ(first_op<op::Linear>(model).projection.weight->columns(), 4);
}

TEST_F(Loading, NumLabelsMustMatchTheClassifierWeights) {
  tensors["score.weight"] = {{3, 32}};
  const auto labels = [&](const std::string& count) {
    load_with(config(R"("architectures": ["LlamaForSequenceClassification"], "num_labels": )" + count),
              {.pools = true});
    return load_pooling(folder.path(), {}).rules.labels;
  };
  EXPECT_THAT(labels("3"), testing::ElementsAre("LABEL_0", "LABEL_1", "LABEL_2"));
  EXPECT_THAT([&] { labels("134217728"); }, refuses("score.weight has the shape [3, 32]"));
}

TEST_F(Loading, ReadsSentenceTransformersPoolingModes) {
  load_with(config());
  write_file(folder.path() / "modules.json",
             "\xEF\xBB\xBF[{\"type\": \"models.Pooling\", \"path\": \"1_Pooling\"}]\r\n// mine");
  std::filesystem::create_directory(folder.path() / "1_Pooling");
  const auto reductions = [&](const std::string& modes) {
    write_file(folder.path() / "1_Pooling/config.json", R"({"pooling_mode": [)" + modes + "]}\r\n");
    return load_pooling(folder.path(), {}).rules.reductions;
  };
  EXPECT_THAT(reductions(R"("max", "CLS")"), testing::ElementsAre(Reduction::kMax, Reduction::kFirst));
  EXPECT_THAT([&] { reductions(R"("max", "max", "max", "max", "max", "max", "max")"); },
              refuses("pooling_mode is a list of 7"));
}

TEST_F(Loading, NamesWhatIsWrongWithALoraAdapter) {
  const Model model = load_with(config(), {.adapters = true});
  const auto read = [&](const std::string& settings) {
    write_file(folder.path() / "adapter_config.json", "\xEF\xBB\xBF{" + settings + "}\r\n");
    return read_lora(folder.path(), model.adapter_sites);
  };
  write_file(folder.path() / "adapter_model.bin", "pickle");
  EXPECT_THAT([&] { read(""); }, refuses("has only pickled weights"));
  const std::string stem = "base_model.model." + query;
  tensors = {{stem + ".lora_A.weight", {{2, 32}}}, {stem + ".lora_B.weight", {{32, 2}}}};
  write_tensors("adapter_model.safetensors");
  EXPECT_EQ(read(R"("r": 2)").sites.front().down->rows(), 2);
  EXPECT_EQ(read(R"("r": 4, "rank_pattern": {"q_proj": 2})").sites.front().down->rows(), 2);
  EXPECT_THAT([&] { read(R"("r": 4)"); }, refuses("r is 4, but must be 2"));
  tensors[stem + ".lora_B.weight"] = {{31, 2}};
  write_tensors("adapter_model.safetensors");
  EXPECT_THAT([&] { read(""); }, refuses("lora_B.weight has the shape [31, 2]"));
}

TEST_F(Loading, TiedEmbeddingsServeAsLmHeadUnlessOneIsStored) {
  const auto is_tied = [&] {
    const Model model = load_with(config(R"("tie_word_embeddings": true)"));
    return std::get<op::Linear>(model.graph.nodes().back().op).projection.weight ==
           first_op<op::Embed>(model).table;
  };
  EXPECT_FALSE(is_tied());
  tensors.erase("lm_head.weight");
  EXPECT_TRUE(is_tied());
  expect_refusal(config(), "no tensor lm_head.weight");
}

TEST_F(Loading, RopeScalingExtendsTheContext) {
  const auto context = [&](const std::string& type, int asked) {
    return load_with(config(R"("rope_scaling": {"factor": 4, "rope_type": ")" + type + "\"}"),
                     {.context = asked})
        .max_context;
  };
  EXPECT_EQ(context("yarn", 0), 8192);
  EXPECT_EQ(context("linear", 0), 8192);
  EXPECT_EQ(context("dynamic", 0), 2048);
  EXPECT_EQ(context("dynamic", 3000), 3000);
  EXPECT_EQ(context("dynamic", 9000), 8192);
}

TEST_F(Loading, OverridingRopeThetaAppliesToRopeParameters) {
  const Model model = load_with(config(R"("rope_parameters": {"rope_theta": 10})"),
                                {.config_overrides = R"({"rope_theta": 256})"});
  EXPECT_FLOAT_EQ(first_op<op::RopeCosSin>(model).frequencies[1], 0.5);
}

TEST_F(Loading, FindsQuantizationSettingsInTheirOwnFile) {
  write_file(folder.path() / "hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})");
  EXPECT_EQ(load_with(config()).quantization, "modelopt");
}

// Older versions of compressed-tensors wrote this; the one that makes the other fixtures cannot.
TEST_F(Loading, PermutesActOrderWeightsByGroupIndex) {
  std::vector<int32_t> groups(32);
  for (int i = 0; i < 32; ++i) groups[i] = i % 2;
  tensors.erase(query + ".weight");
  tensors[query + ".weight_packed"] = {{32, 4}, "I32", std::string(512, '\xB9')};  // alternating 1 and 3
  tensors[query + ".weight_scale"] = {{1, 2}, "F32", raw_list<float>({10, 100})};
  tensors[query + ".weight_g_idx"] = {{32}, "I32", raw_list(groups)};
  const Model model = load_with(config());
  const std::vector<int>& order = first_op<op::Columns>(model).indices;
  const std::vector<float> weights = row_of(*first_op<op::Linear>(model).projection.weight, 5);
  for (int i = 0; i < 32; ++i) EXPECT_EQ(weights[i], order[i] % 2 == 0 ? 10 : 300);

  groups[0] = 1;
  tensors[query + ".weight_g_idx"].bytes = raw_list(groups);
  expect_refusal(config(), "does not put 16 columns in each group");
}

GgufWriter tiny_gguf(const std::string& architecture) {
  GgufWriter writer;
  writer.text("general.architecture", architecture);
  for (const auto& [key, value] : std::map<std::string, int>{{"block_count", 1},
                                                             {"context_length", 99},
                                                             {"embedding_length", 32},
                                                             {"feed_forward_length", 32},
                                                             {"attention.head_count", 2}}) {
    writer.number("llama." + key, value);
  }
  writer.text("tokenizer.ggml.model", "llama").texts("tokenizer.ggml.tokens", {"<s>", "a", "b", "ab"});
  writer.numbers("tokenizer.ggml.token_type", {3, 1, 1, 1}).number("tokenizer.ggml.bos_token_id", 0);
  for (const char* name : {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"}) {
    writer.tensor("blk.0." + std::string(name) + ".weight", {32, 32}, GgufWriter::kQ8,
                  std::string(32 * 34, '\0'));
  }
  for (const char* name : {"blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"}) {
    writer.tensor(std::string(name) + ".weight", {32}, GgufWriter::kF32, std::string(128, '\0'));
  }
  return writer.tensor("token_embd.weight", {4, 32}, GgufWriter::kQ8, std::string(4 * 34, '\0'));
}

TEST_F(Loading, RefusesOtherGgufArchitecturesByName) {
  const auto load_gguf = [&](const GgufWriter& writer) {
    return load(write_file(folder.path() / "m.gguf", writer.bytes()));
  };
  EXPECT_EQ(load_gguf(tiny_gguf("llama")).max_context, 99);
  EXPECT_THAT([&] { load_gguf(tiny_gguf("mamba")); },
              ThrowsMessage<std::runtime_error>(HasSubstr(R"(architecture is "mamba")")));
  // With experts it is Mixtral, which needs a router.
  EXPECT_THAT([&] { load_gguf(tiny_gguf("llama").number("llama.expert_count", 8)); },
              ThrowsMessage<std::runtime_error>(HasSubstr("no tensor blk.0.ffn_gate_inp")));
}

TEST_F(Loading, NamesTheGgufSettingThatIsWrong) {
  const auto expect = [&](const GgufWriter& writer, const std::string& cause) {
    EXPECT_THAT([&] { load(write_file(folder.path() / "m.gguf", writer.bytes())); }, refuses(cause));
  };
  expect(tiny_gguf("llama").number("llama.rope.dimension_count", 8),
         "rope.dimension_count is 8, but must be 16");
  expect(tiny_gguf("llama").number("llama.nextn_predict_layers", 1), "nextn_predict_layers is 1");
  expect(tiny_gguf("llama").number("llama.attention.head_count_kv", 1),
         "attn_k.weight has the shape [32, 32]");
  expect(tiny_gguf("llama").numbers("llama.attention.sliding_window_pattern", std::vector(5000, 1)),
         "sliding_window_pattern has 5000 entries");
}

TEST_F(Loading, GgufRopeScalingDefaultsToLinear) {
  const auto first_frequency = [&](const GgufWriter& writer) {
    return first_op<op::RopeCosSin>(load(write_file(folder.path() / "m.gguf", writer.bytes())))
        .frequencies[0];
  };
  for (const char* key : {"llama.rope.scale_linear", "llama.rope.scaling.factor"}) {
    EXPECT_EQ(first_frequency(tiny_gguf("llama").number(key, 4)), 0.25);
    EXPECT_EQ(first_frequency(tiny_gguf("llama").number(key, 0)), 1);
    EXPECT_EQ(first_frequency(tiny_gguf("llama").number(key, 4).text("llama.rope.scaling.type", "none")), 1);
  }
}

TEST_F(Loading, ACorruptGgufHeaderLoadsOrFailsWithOneLine) {
  const GgufWriter writer = tiny_gguf("llama");
  const size_t header_bytes = writer.header().size();
  std::mt19937 random(1);
  int refused = 0;
  constexpr int kTrials = 1000;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string bytes = writer.bytes();
    bytes[random() % header_bytes] = static_cast<char>(trial % 2 == 0 ? random() : random() % 16);
    try {
      const auto file = write_file(folder.path() / "m.gguf", bytes);
      checkpoint::read_gguf_text(file);
      const Model model = load(file);
      for (const Node& node : model.graph.nodes()) {
        const auto* linear = std::get_if<op::Linear>(&node.op);
        if (linear != nullptr) row_of(*linear->projection.weight, node.width - 1);
      }
    } catch (const std::runtime_error& error) {
      ASSERT_THAT(error.what(), AllOf(HasSubstr("; "), Not(HasSubstr("\n"))));
      ++refused;
    }
  }
  EXPECT_GT(refused, kTrials / 2);
  EXPECT_LT(refused, kTrials);
}

}  // namespace
}  // namespace sluice::models
