from setuptools import find_packages, setup

# options/ stays at the top of the checkout, where BasicSR users look, and ships inside the package.
OPTION_PACKAGES = ["", "._base_", ".leave_one_out", ".lists", ".starter"]

setup(
    packages=[
        *find_packages(include=["adanec_plugin*"]),
        *(f"adanec_plugin.options{suffix}" for suffix in OPTION_PACKAGES),
    ],
    package_dir={"adanec_plugin.options": "options"},
    package_data={"": ["*.yml", "*.txt", "*.html", "*.safetensors", "py.typed"]},
)
