name: pipe
