"""Reading and writing of run directories and model directories. torch is imported only when a network is needed."""
