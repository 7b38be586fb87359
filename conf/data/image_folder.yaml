_target_: shoal.trainer.data.image_folder.load_image_folder
path: null # a folder for each class, directly or under train/ and val/
val_path: null
image_size: 224
augment: true
min_crop: 0.08 # of the area, in a random crop
flip: true
max_pixels: 120000000
check: true # decode every image once before the first run
cache_dir: null # ~/.cache/shoal
processor: null # a Hugging Face model whose preprocessing to use
