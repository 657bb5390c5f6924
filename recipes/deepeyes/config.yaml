# DeepEyes: the policy may zoom into the picture before it answers.
# Meant for one node with 8 GPUs of 80 GB. It has not been run at that size.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct

data:
  train_files:
    - data/deepeyes/data_0.1.2_visual_toolbox_v2.parquet
    - data/deepeyes/data_v0.8_visual_toolbox_v2.parquet
    - data/deepeyes/data_thinklite_reasoning_acc.parquet
  custom_cls: {path: recipes/deepeyes/dataset.py, name: DeepEyesDataset}
  max_pixels: 1003520  # 1,280 tokens for the picture, and at most that for each crop
  max_prompt_length: 4096
  max_response_length: 8192  # crops count
  train_batch_size: 128

rollout:
  n: 16
  batch_size: 32
  max_turns: 5
  tools:
    - path: recipes/deepeyes/zoom.py
      name: image_zoom_in_tool
      kwargs: {grid: null}  # boxes are in resized pixels; for Qwen3-VL, set 1000

reward:
  path: recipes/deepeyes/reward.py
  name: compute_score
  kwargs:
    judge_url: null  # an OpenAI-compatible base URL, ending in /v1; null judges by rule alone
    judge_model: null

actor:
  lr: 1.0e-6
  gradient_checkpointing: true

trainer:
  total_training_steps: 160
  save_freq: 20
  output_dir: outputs/deepeyes
