"""Fashion-MNIST: 70,000 images of clothing, in MNIST's format."""

from functools import partial

from gpubench.datasets.catalog import mnist

CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
FILES = mnist.remote_files(
    bases=(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    facts=(
        (26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
        (29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        (4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
        (5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    ),
)

SPEC = mnist.mnist_like_spec(
    title="Fashion-MNIST clothing",
    credit="Zalando SE; Xiao, Rasul and Vollgraf, arXiv:1708.07747. MIT licence.",
    preset="fashion-mnist-cnn",
    open=partial(mnist.open_set, name="fashion-mnist", classes=CLASSES),
    fetch=lambda request: request.download("fashion-mnist", FILES),
)
