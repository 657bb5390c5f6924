# Geometry3K (diagrams) and GSM8K (text) in one GRPO run.
# Meant for one node with 8 GPUs of 80 GB. It has not been run at that size.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct

data:
  train_files:
    - {path: "hiyouga/geometry3k@train", data_source: geometry3k, weight: 0.6}
    - {path: "openai/gsm8k:main@train", data_source: gsm8k, weight: 0.4}
  val_files:
    - {path: "hiyouga/geometry3k@validation", data_source: geometry3k}
    - {path: "openai/gsm8k:main@test", data_source: gsm8k}
  format_prompt: recipes/geo3k_gsm8k/prompt.jinja
  max_pixels: 1003520  # 1,280 tokens an image
  max_prompt_length: 2048
  max_response_length: 2048
  train_batch_size: 256

rollout:
  n: 8

reward:
  name: math

actor:
  lr: 1.0e-6
  mini_batch_size: 64
  gradient_checkpointing: true

trainer:
  total_training_steps: 200
  save_freq: 20
  test_freq: 20
  output_dir: outputs/geo3k_gsm8k
