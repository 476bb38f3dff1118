// llama_logits MODEL TOKENS LOGITS [flash]: llama.cpp's logits for every position, in float32.
// TOKENS holds raw int32 values, and LOGITS gets raw rows of floats.
#include <cmath>
#include <cstdio>
#include <vector>

#include "llama.h"

namespace {

const float* row_of(const ggml_tensor* tensor, int64_t row) {
  return reinterpret_cast<const float*>(static_cast<char*>(tensor->data) + row * tensor->nb[1]);
}

// llama.cpp looks GELU up in a table of halves, and that rounding would hide a small fault. A
// result that is within it of the true one is replaced by the true one; any other stays.
bool unround_gelu(ggml_tensor* node, bool asking, void*) {
  if (asking)
    return node->op == GGML_OP_GLU && ggml_get_glu_op(node) == GGML_GLU_OP_GEGLU && node->src[1];
  for (int64_t row = 0; row < ggml_nrows(node); ++row) {
    float* out = const_cast<float*>(row_of(node, row));
    for (int64_t i = 0; i < node->ne[0]; ++i) {
      const double x = row_of(node->src[0], row)[i], up = row_of(node->src[1], row)[i];
      const double gelu = x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
      if (std::abs(out[i] - gelu * up) <= std::abs(up) * (std::abs(x) * 0x1p-9 + 0x1p-23))
        out[i] = gelu * up;
    }
  }
  return true;
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4) return 2;
  FILE* input = std::fopen(arguments[2], "rb");
  FILE* output = std::fopen(arguments[3], "wb");
  if (!input || !output) return 2;
  std::vector<llama_token> tokens;
  for (llama_token token; std::fread(&token, sizeof token, 1, input);) tokens.push_back(token);
  const int length = tokens.size();

  llama_backend_init();
  llama_model_params loading = llama_model_default_params();
  loading.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(arguments[1], loading);
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = options.n_ubatch = length;
  options.n_threads = options.n_threads_batch = 1;
  options.offload_kqv = options.op_offload = false;
  options.type_k = options.type_v = GGML_TYPE_F32;
  // Flash attention rounds most families' keys and values to halves.
  options.flash_attn_type =
      count > 4 ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.cb_eval = unround_gelu;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;

  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos at = 0; at < length; ++at) {
    const llama_pos axes[] = {at, at, at, at};
    llama_batch_ext_add_token(batch, 0, tokens[at]);
    llama_batch_ext_set_pos(batch, at, axes);
    llama_batch_ext_set_output_logits(batch, at, true);
  }
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int at = 0; at < length; ++at)
    std::fwrite(llama_get_logits_ith(context, at), sizeof(float), vocabulary, output);
  return std::fclose(output) != 0;
}
