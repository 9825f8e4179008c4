# Further pre-training of all the weights, on one GPU. It streams WikiText from the hub.
recipe: pretrain
model_name: Qwen/Qwen2.5-0.5B
train_data_path: Salesforce/wikitext
eval_data_path: Salesforce/wikitext
dataset_config: wikitext-103-raw-v1
output_dir: outputs/pretrain-qwen2.5-0.5b

# 32,768 tokens a step.
max_seq_length: 1024
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
max_steps: 1000
save_steps: 200

learning_rate: 2.0e-5
min_learning_rate: 2.0e-6
weight_decay: 0.1
