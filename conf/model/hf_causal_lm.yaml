_target_: shoal.models.AutoCausalLM
name: null # on the Hugging Face hub, or a folder; data=text takes its tokenizer
dropout: null # the model's own
pretrained: true
revision: null # a branch, tag or commit on the hub
attention: null # transformers' choice; or sdpa, eager, flex_attention, flash_attention_2
