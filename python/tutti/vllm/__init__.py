"""A KV connector for vLLM, for disaggregated prefill and decode. docs/vllm.md describes its use.

vllm serve MODEL --kv-transfer-config \\
    '{"kv_connector": "TuttiConnector", "kv_connector_module_path": "tutti.vllm", "kv_role": "kv_producer"}'
"""

from ._connector import TuttiConnector

__all__ = ["TuttiConnector"]
