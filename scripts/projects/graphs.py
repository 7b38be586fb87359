"""Packages for graphs, whose batches are objects with no row for each sample."""

from typing import Any

import chemprop
import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric as pyg
import torch_geometric.data.lightning

_MOLECULES = "CCO CCC c1ccccc1 CC(=O)O CCN C1CCCCC1 CC(C)O OCCO CCCl CC#N c1ccncc1 CCOC CNC"


def mpnn(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """MPNN, with `predict`"""
    points = [
        chemprop.data.MoleculeDatapoint.from_smi(text, np.random.rand(1))
        for text in _MOLECULES.split()
    ]
    data = chemprop.data.MoleculeDataset(points)
    parts = chemprop.nn.BondMessagePassing(d_h=16), chemprop.nn.MeanAggregation()
    model = chemprop.models.MPNN(*parts, chemprop.nn.RegressionFFN(input_dim=16, hidden_dim=8))
    train, val = (chemprop.data.build_dataloader(data, 5, shuffle=own) for own in (True, False))
    trainer = L.Trainer(**arguments | {"precision": "32-true"}, max_epochs=3)  # it has no float64
    trainer.fit(model, train, val)
    return trainer, [dict(trainer.callback_metrics), trainer.predict(model, val)]


class _Classifier(L.LightningModule):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network, self.head = network, pyg.nn.MLP([8, 8, 3], norm=None)

    def training_step(self, graphs: Any, index: int) -> torch.Tensor:
        nodes = self.network(graphs.x, graphs.edge_index)
        loss = F.cross_entropy(self.head(pyg.nn.global_mean_pool(nodes, graphs.batch)), graphs.y)
        self.log("loss", loss, batch_size=graphs.num_graphs)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 0.01)


def _fit(network: torch.nn.Module, arguments: dict[str, Any]) -> tuple[Any, Any]:
    graphs = [
        pyg.data.Data(
            torch.randn(nodes := 3 + i % 5, 4, dtype=torch.float64),
            torch.randint(nodes, (2, 2 * nodes)),
            y=torch.tensor([i % 3]),
        )
        for i in range(19)
    ]
    data = pyg.data.lightning.LightningDataset(graphs, batch_size=8, pin_memory=False)
    (trainer := L.Trainer(**arguments, max_epochs=2)).fit(_Classifier(network), data)
    return trainer, None


def gcn(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """GCN"""
    return _fit(pyg.nn.GCN(4, 8, num_layers=3), arguments)


def lazy_sage(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """GraphSAGE, with lazy layers"""
    return _fit(pyg.nn.GraphSAGE(-1, 8, num_layers=3), arguments)
