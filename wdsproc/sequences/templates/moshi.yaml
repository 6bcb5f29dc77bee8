kind: moshi
codecs: [mimi]
codebooks: 8
codebook_size: 2048
max_length: 3000
