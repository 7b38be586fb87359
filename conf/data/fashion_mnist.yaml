_target_: shoal.trainer.data.fashion_mnist.load_fashion_mnist
path: null # the folder of the IDX files; by default Debian's, or else they are downloaded
image_size: 32
augment: false
url: null # of a mirror
cache_dir: null # ~/.cache/shoal
