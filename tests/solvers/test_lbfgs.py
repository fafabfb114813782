import torch

from milgpu.solvers.lbfgs import minimize


def check_rosenbrock(device):
    """Each problem has its own minimum, at (a, a^2)."""
    a = torch.tensor([1.0, -2.0, 0.5, 3.0], dtype=torch.float64)
    a_on_device = a.to(device)
    start = torch.tensor([[-1.2, 1], [5, 5], [0.5, 0.25], [0, 0]], dtype=torch.float64)

    def rosenbrock(x, problems):
        return (a_on_device[problems] - x[:, 0]) ** 2 + 100 * (x[:, 1] - x[:, 0] ** 2) ** 2

    result = minimize(rosenbrock, start.to(device), tol=1e-8)
    torch.testing.assert_close(result.x.cpu(), torch.stack([a, a**2], 1), atol=1e-6, rtol=0)
    assert result.converged.tolist() == [True] * 4
    assert result.iterations.tolist()[2] == 0  # it starts at its minimum
    assert max(result.iterations.tolist()) < 100


def test_rosenbrock():
    check_rosenbrock("cpu")


def test_rosenbrock_on_a_device(accelerator):
    check_rosenbrock(accelerator)


def test_quadratics_reach_their_closed_form():
    generator = torch.Generator().manual_seed(0)
    roots = torch.randn((5, 40, 30), generator=generator, dtype=torch.float64)
    b = torch.randn((5, 30), generator=generator, dtype=torch.float64)
    a = roots.mT @ roots

    def objective(x, problems):
        return torch.einsum("pi,pij,pj->p", x, a[problems], x) / 2 - (b[problems] * x).sum(1)

    result = minimize(objective, torch.zeros_like(b), tol=1e-7)
    torch.testing.assert_close(result.x, torch.linalg.solve(a, b), atol=1e-6, rtol=0)
    assert not minimize(objective, torch.zeros_like(b), max_iter=3).converged.any()


def test_a_step_into_nan_is_taken_back_and_a_nan_problem_fails_alone():
    start = torch.tensor([[0.5], [30.0], [-1.0]], dtype=torch.float64)
    result = minimize(lambda x, _: (10 * x - x.log())[:, 0], start)
    assert result.converged.tolist() == [True, True, False]
    torch.testing.assert_close(result.x[:2], torch.full((2, 1), 0.1, dtype=torch.float64))
