"""accelerate's offload folder: `index.json`, and a `.dat` file for each tensor."""
