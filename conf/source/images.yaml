_target_: milgpu.data.extract_images
encoder: facebook/dinov2-small # a name or folder of transformers or timm, or {_target_: your.Module}
tile: 224 # pixels
mpp: 0.5 # micrometres to a pixel, for images of a known resolution
slide_mpp: null # the images' own: a number for those that state none, or a table of image and mpp
overlap: 0.0
min_tissue: 0.25
points: null # a table of image, x and y, in place of the grid
instance_label: null
positive: null
pixels: null # the side of the encoder's input; this and the next three are its publisher's unless you state them
mean: null
std: null
pooling: null # cls, mean, cls+mean, projection or flatten
crop: false # true takes the publisher's central crop of each tile
encoder_args: null # for timm.create_model, such as {init_values: 1e-5}
batch_size: 32
precision: auto # bfloat16 where that is fast and agrees with float32; or float32
part: 0 # of so many parts, among which the images are shared
parts: 1
device: ${device}
