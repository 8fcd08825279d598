"""Large datasets in shards: Hugging Face's Parquet, WebDataset's tar files, and ArrayRecord."""
