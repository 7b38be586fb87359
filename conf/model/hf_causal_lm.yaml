_target_: shoal.models.HFCausalLM
name: null # on the Hugging Face hub, or a folder; data=text takes its tokenizer
dropout: null # the model's own
pretrained: true
