// Prints llama.cpp's float32 logits at every position of the given tokens, with the settings that
// llama-server is timed with. llama-perplexity would score only the second half of the positions,
// against a reference rounded to 16 bits and cut off at a probability of e^-16.

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static void print_errors(enum ggml_log_level level, const char* text, void* unused) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char** argv) {
  if (argc < 4) return fputs("usage: llama_logits FILE THREADS TOKEN...\n", stderr), 2;
  const int tokens = argc - 3;
  llama_log_set(print_errors, NULL);
  llama_backend_init();

  struct llama_model_params loading = llama_model_default_params();
  loading.n_gpu_layers = 0;
  struct llama_model* model = llama_model_load_from_file(argv[1], loading);
  if (!model) return 1;

  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = tokens;
  settings.n_threads = settings.n_threads_batch = atoi(argv[2]);
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  struct llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;

  struct llama_batch batch = llama_batch_init(tokens, 0, 1);
  batch.n_tokens = tokens;
  for (int i = 0; i < tokens; i++) {
    batch.token[i] = atoi(argv[3 + i]);
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = 1;
  }
  if (llama_decode(context, batch)) return 1;

  const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int i = 0; i < tokens; i++) {
    fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
  }
  return fflush(stdout) != 0;
}
