name: synthetic
root: outputs/synthetic # cache directory for the generated images
train: 800 # number of images
val: 100
test: 100
size: 256 # image height and width, in pixels
max_items: 3 # maximum number of threats in an image
item_size: 0.3 # typical length of a threat, as a fraction of size
seed: 0
