"""vLLM as a replica's engine, through its async engine and a KV connector."""
