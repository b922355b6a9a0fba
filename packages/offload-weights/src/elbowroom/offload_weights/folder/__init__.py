"""Reading and writing accelerate's offload folder, which has an `index.json` and one `.dat` file per tensor."""
