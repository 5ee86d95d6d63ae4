"""Import this before torch: it keeps tests on the CPU and on loopback, with dummy credentials."""

import os

ACCESS_KEY = "test-user"
SECRET_KEY = "test-password"
AZURE_ACCOUNT = "account"
AZURE_KEY = "dGVzdC1wYXNzd29yZA=="

_CLOUD_VARIABLES = ("AWS_", "AZURE_", "AZURITE_", "CLOUDSDK_", "FSSPEC_", "GCE_", "GCSFS_", "GOOGLE_")


def azure_connection(endpoint, key=AZURE_KEY):
    return f"AccountName={AZURE_ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{AZURE_ACCOUNT}"


# Forked ranks cannot use a GPU or OpenMP threads that the parent has started.
for name in [name for name in os.environ if name.startswith(_CLOUD_VARIABLES)]:
    del os.environ[name]
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    AWS_ACCESS_KEY_ID=ACCESS_KEY,
    AWS_SECRET_ACCESS_KEY=SECRET_KEY,
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # until a test server replaces it
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    AZURE_STORAGE_CONNECTION_STRING=azure_connection("http://127.0.0.1:9"),
    # gcsfs would ask the metadata address for a token, and again for its telemetry, and would open a gRPC channel.
    FSSPEC_GS_TOKEN="anon",
    FSSPEC_GCS_TOKEN="anon",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    CLOUDSDK_CONFIG=os.devnull,
    # Without a connection string, adlfs would ask the metadata address for a managed identity.
    AZURE_STORAGE_ANON="true",
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
)
