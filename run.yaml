max_pixels: 5000
min-pixels: 4000
output_dir: null
data_path: ['a "b".json']
