import os

# Read as vLLM is imported: no usage reports, no probe for this machine's address, and the weight routes on.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_SERVER_DEV_MODE="1",
    VLLM_TARGET_DEVICE="cpu",
)
