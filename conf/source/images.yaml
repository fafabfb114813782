_target_: milgpu.data.extract_images
encoder: facebook/dinov2-small # a Hugging Face name or folder, or {_target_: your.Module}
tile: 224 # pixels
mpp: 0.5 # micrometres to a pixel, for whole slides
overlap: 0.0
min_tissue: 0.25
points: null # a table of image, x and y, in place of the grid
instance_label: null
positive: null
pixels: null
batch_size: 32
device: ${device}
