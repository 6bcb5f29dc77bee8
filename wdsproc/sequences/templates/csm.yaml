kind: csm
codecs: [mimi]
codebooks: 32
codebook_size: 2048
speakers: ["[0]", "[1]", "[2]", "[3]", "[4]", "[5]", "[6]", "[7]", "[8]", "[9]"]
max_length: 2048
